// The schedules, and the destinations that they notify.

import { get, post, send } from "./api.js";
import { h } from "./dom.js";
import { apiQuery, pager } from "./lists.js";
import { STATUSES, badge, block, card, count, duration, empty, facts, heading, pretty, problems, runLink, runsAddress, statusBadge, table } from "./parts.js";

const WITHOUT_RUN = { skipped: ["Skipped", "cancelled"], missed: ["Missed", "failed"], refused: ["Refused", "failed"], submitted: ["Run deleted", "cancelled"] };

/** @param {import("./page.js").Page} page */
export async function scheduleList(page) {
  const draw = async () => {
    const [found, destinations] = await Promise.all([get(`schedules?${apiQuery(page.query)}`, page.signal), get("destinations", page.signal)]);
    return [
      h("div.stack", problems(found.problems.map((each) => `Not in force: ${each}`))),
      found.items.length ? scheduleTable(found.items) : empty("No schedules yet", "Run something every night with ", h("code", "nexus schedule create"), "."),
      pager("schedules", page.query, found.nextCursor),
      destinations.items.length > 0 && card("Destinations", destinationTable(page, destinations.items)),
    ];
  };
  page.show("Schedules", heading("Schedules"), await page.live(draw));
}

/** @param {import("./page.js").Page} page */
export async function schedulePage(page, name) {
  const draw = async () => {
    const [text, ticks] = await Promise.all([
      send(`schedules/${name}`, { signal: page.signal }),
      get(`schedules/${name}/ticks?limit=25&${apiQuery(page.query)}`, page.signal),
    ]);
    /** @type {Api.ScheduleInfo} */
    const schedule = JSON.parse(text);
    const next = schedule.next.length ? h("ul.plain", schedule.next.map((each) => h("li", inZone(each, schedule)))) : h("p.muted", "None while it is paused.");
    return [
      heading([h("span", name), stateBadge(schedule)], actions(page, schedule)),
      h("div.stack", schedule.reason && h(`p.notice.${schedule.state === "paused" ? "waiting" : "bad"}`, schedule.reason)),
      h("section.card", particulars(schedule)),
      h("div.pair", card("Next times", next), card("Parameters", block(pretty(text, (all) => all.spec.parameters), "Parameters"))),
      card(
        "Ticks",
        ticks.items.length ? tickTable(ticks.items, schedule) : empty("It has not ticked yet"),
        h("div.heading", h("a", { href: runsAddress({ schedule: name }) }, "All of its runs"), pager(`schedules/${name}`, page.query, ticks.nextCursor)),
      ),
    ];
  };
  page.show(`Schedule ${name}`, await page.live(draw));
}

/** @param {Api.ScheduleInfo[]} schedules */
function scheduleTable(schedules) {
  const mark = (tick, schedule) => {
    const [name, tone] = outcomeOf(tick);
    const label = `${name}: ${inZone(tick.at, schedule).textContent}`;
    return h(`a.mark.${tone}`, { href: tick.stage ? `#/runs/${tick.run}` : `#/schedules/${schedule.name}`, title: label, "aria-label": label });
  };
  return table("Schedules", schedules, {
    Schedule: (each) => [h("a", { href: `#/schedules/${each.name}` }, each.name), h("small", each.spec.code?.function ?? each.spec.algorithm)],
    When: (each) => [each.description, h("small", each.spec.timeZone)],
    State: (each) => [stateBadge(each), each.reason && h("small", each.reason)],
    Next: (each) => each.next.slice(0, 2).map((at, index) => h(index ? "small" : "span", inZone(at, each))),
    "Last outcome": (each) => each.ticks.length > 0 && [outcomeBadge(each.ticks[0]), h("small.clip", each.ticks[0].reason)],
    "Last five": (each) => h("span.marks", each.ticks.toReversed().map((tick) => mark(tick, each))),
  });
}

/** @param {Api.TickInfo[]} ticks */
function tickTable(ticks, schedule) {
  return table("Ticks", ticks, {
    Tick: (tick) => [inZone(tick.at, schedule), tick.lastAt && h("small", `${count(tick.count)} ticks, until `, inZone(tick.lastAt, schedule))],
    Trigger: (tick) => tick.trigger,
    Outcome: outcomeBadge,
    Run: (tick) => tick.stage && [runLink(tick.run), tick.retriedBy && h("small", "retried as ", runLink(tick.retriedBy))],
    Why: (tick) => tick.reason,
  });
}

/** @param {Api.DestinationInfo[]} destinations */
function destinationTable(page, destinations) {
  const test = (name) => send(`destinations/${name}/test`, { method: "POST" }).then(() => `A test is on its way to ${name}.`);
  return table("Destinations", destinations, {
    Destination: (each) => each.name,
    Kind: (each) => each.kind,
    Waiting: (each) => count(each.waiting),
    Problem: (each) => each.problem,
    ...(page.operatesFleet && { Actions: (each) => page.action("Send a test", () => test(each.name), { key: each.name }) }),
  });
}

/** @param {Api.ScheduleInfo} schedule */
function particulars({ spec, description, owner, fromManifest }) {
  /** @type {string[]} */
  const events = spec.notify && (spec.notify.events ?? ["failure", "missed"]).filter((each) => each !== "late");
  if (spec.notify?.lateAfterSeconds) events.push(`late after ${duration(spec.notify.lateAfterSeconds)}`);
  return facts({
    Algorithm: spec.algorithm,
    Function: spec.code && h("code", spec.code.function),
    When: [description, h("small", h("code", spec.cron))],
    "Time zone": spec.timeZone,
    Overlap: spec.overlap,
    "Catch-up": spec.catchUp === "all" ? `all, at most ${spec.catchUpLimit}` : spec.catchUp,
    Queue: spec.queue,
    Notifies: spec.notify && [spec.notify.to.join(", "), h("small", `on ${events.join(", ")}`)],
    Owner: fromManifest ? "Its manifest" : owner,
  });
}

function actions(page, { name, state, mayChange, fromManifest, spec }) {
  if (!mayChange) return null;
  const path = `schedules/${name}`;
  const runNow = async () => page.leaveFor(`#/runs/${(await post(`${path}/run`)).id}`);
  const backfill = async ({ from, to }) => {
    const { sweep } = await post(`${path}/backfill`, { from: `${from}T00:00:00`, to: `${to}T23:59:59` });
    return sweep ? page.leaveFor(`#/sweeps/${sweep}`) : "Each tick of those days has a run already.";
  };
  const days = { from: ["First day", { type: "date", required: true }], to: ["Last day", { type: "date", required: true }] };
  const remove = () => send(path, { method: "DELETE" }).then(() => page.leaveFor("#/schedules"));
  const toggle = state === "paused" ? "Resume" : "Pause";
  return [
    page.action("Run now", runNow, { question: spec.overlap === "replace" && `Run ${name} now, and cancel any unfinished run of it?`, kind: "primary" }),
    page.action(toggle, () => post(`${path}/${toggle.toLowerCase()}`).then(() => null)),
    page.action("Backfill", backfill, { question: `Run each tick of ${name} that has no run, on these days in ${spec.timeZone}?`, fields: days }),
    !fromManifest && page.action("Delete", remove, { question: `Delete schedule ${name}? Its runs stay.`, kind: "danger" }),
  ];
}

const outcomeOf = (tick) => (tick.status ? [STATUSES[tick.status], tick.status] : WITHOUT_RUN[tick.outcome]);
const outcomeBadge = (tick) => (tick.status ? statusBadge(tick) : badge(WITHOUT_RUN[tick.outcome][0], WITHOUT_RUN[tick.outcome][1]));
const stateBadge = ({ state, reason }) => badge(state, state === "paused" ? "waiting" : reason ? "failed" : "completed");

/** A schedule's times are shown in its own zone, so that they read like its cron expression. */
function inZone(text, { spec }) {
  /** @type {Intl.DateTimeFormatOptions} */
  const style = { weekday: "short", year: "numeric", month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  return h("time.whole", { datetime: text, title: text }, new Date(text).toLocaleString([], { ...style, timeZone: spec.timeZone, timeZoneName: "short" }));
}
