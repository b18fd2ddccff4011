// The run list. Its filters are the address's query, under the API's own names.

import { SLOW_SECONDS, get } from "./api.js";
import { h } from "./dom.js";
import { apiQuery, choiceFilter, filterForm, isTabbingThroughRows, pager, textFilter } from "./lists.js";
import { STATUSES, between, empty, heading, moment, plural, runLink, runsAddress, shortId, statusBadge, table } from "./parts.js";

const PAGE_SIZE = 50;
const TEXT_FILTERS = { id: "Id", algorithm: "Algorithm", tag: "Tag", queue: "Queue" };
const inFull = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
// These filters have no field. Other pages set them in their links to this list.
const OTHER_FILTERS = {
  sweep: (id) => `Sweep ${shortId(id)}`,
  schedule: (name) => `Schedule ${name}`,
  shard: (name) => `On shard ${name}`,
  parent: (id) => `Children of ${shortId(id)}`,
  after: (id) => `Coming after ${shortId(id)}`,
  before: (id) => `Needed by ${shortId(id)}`,
  stage: (stage) => `Stage ${stage}`,
  since: (time) => `Received since ${inFull(time)}`,
  until: (time) => `Received before ${inFull(time)}`,
  finishedSince: (time) => `Finished since ${inFull(time)}`,
  latest: () => "Not retried",
  held: () => "Held since a restore",
};

/** @param {import("./page.js").Page} page */
export async function runList(page) {
  const { query, signal } = page;
  const liveSwitch = h("input", { type: "checkbox", checked: true });
  const list = await page.live(() => draw(page), () => !liveSwitch.checked || isTabbingThroughRows());
  const drawTotal = async () => {
    const { total, exact } = await get(`runs/counts?${apiQuery(query)}`, signal, SLOW_SECONDS);
    return h("p.muted", { id: "total" }, exact ? "" : "More than ", plural(total, "run"), h("span.while-tabbing", ". The list stands still while the keyboard is in it."));
  };
  const fields = [choiceFilter(query, "status", "Status", STATUSES), Object.entries(TEXT_FILTERS).map(([name, label]) => textFilter(query, name, label))];
  const total = page.later(drawTotal, () => !liveSwitch.checked);
  page.show("Runs", heading("Runs", h("label.switch", liveSwitch, "Live")), filterForm("runs", query, fields, OTHER_FILTERS), total, list);
}

/** @param {Api.RunSummary[]} runs */
export function runTable(label, runs) {
  return table(label, runs, {
    Run: (run) => [runLink(run.id), run.row && h("small", `row ${run.row}`), run.schedule && h("small", `schedule ${run.schedule}`)],
    Algorithm: (run) => [h("a.plain", { href: runsAddress({ algorithm: run.algorithm }) }, run.algorithm), run.function && h("small.clip", run.function)],
    Status: (run) => [statusBadge(run), run.retriedBy && h("small", "retried")],
    Tag: (run) => run.tag && h("a.plain.clip", { href: runsAddress({ tag: run.tag }), title: run.tag }, run.tag),
    Received: (run) => moment(run.receivedAt),
    Time: (run) => timeOf(run) && h("span.whole", timeOf(run)),
    Why: (run) => (run.reason ?? run.error) && h("span.clip.muted", run.reason ?? run.errorGist),
  });
}

/**
 * Returns how long the run has run. A run that waits again gets null, since its start is that of an earlier attempt.
 * @param {Api.RunSummary} run
 */
export const timeOf = (run) => (run.startedAt && run.shard && run.status !== "waiting" ? between(run.startedAt, run.finishedAt) : null);

/** @param {import("./page.js").Page} page */
async function draw(page) {
  const { items, nextCursor } = await get(`runs?${apiQuery(page.query)}&limit=${PAGE_SIZE}`, page.signal, page.query.size ? SLOW_SECONDS : undefined);
  const none = page.query.size
    ? empty("No run matches", "An id may be shortened. The other filters match exactly. ", h("a", { href: "#/runs" }, "Show all runs"), ".")
    : empty("No runs yet", "Start one from ", h("a", { href: "#/templates" }, "a template"), ", or with ", h("code", "nexus submit"), ".");
  return [items.length ? runTable("Runs", items) : none, pager("runs", page.query, nextCursor)];
}
