// The sweeps, and one sweep's page.

import { SLOW_SECONDS, download, get, postAll } from "./api.js";
import { h } from "./dom.js";
import { apiQuery, pager } from "./lists.js";
import { REASON } from "./page.js";
import { bar, card, count, duration, empty, facts, figure, heading, moment, plural, runLink, shortId, statusTiles, table } from "./parts.js";
import { group } from "./relatives.js";
import { resultCards } from "./results.js";

/** @typedef {import("./page.js").Page} Page */

/** @param {Page} page */
export async function sweepList(page) {
  const draw = async () => {
    const { items, nextCursor } = await get(`sweeps?${apiQuery(page.query)}`, page.signal, SLOW_SECONDS);
    const none = empty("No sweeps yet", "Run every row of a spreadsheet with ", h("code", "nexus submit ALGORITHM --each FILE"), ".");
    return [items.length ? sweepTable(items) : none, pager("sweeps", page.query, nextCursor)];
  };
  page.show("Sweeps", heading("Sweeps"), await page.live(draw));
}

/** @param {Api.SweepSummary[]} sweeps */
export function sweepTable(sweeps) {
  return table("Sweeps", sweeps, {
    Sweep: (sweep) => h("a", { href: `#/sweeps/${sweep.id}` }, nameOf(sweep)),
    Algorithm: (sweep) => sweep.algorithm,
    Progress: (sweep) => [progress(sweep), sweep.secondsLeft !== null && h("small", `${roughly(sweep.secondsLeft)} left`)],
    Finished: (sweep) => h("span.whole", `${count(sweep.finished)} of ${count(sweep.rows)}`),
    Failed: (sweep) => figure(sweep.statuses.failed, { sweep: sweep.id, latest: true, status: "failed" }),
    Started: (sweep) => moment(sweep.createdAt),
  });
}

/** @param {Page} page */
export async function sweepPage(page, name) {
  const known = { id: name }; // `last` may come to name another sweep while the page is open.
  const summary = await page.live(() => draw(page, known));
  const drawRest = async () => {
    const [failures, after] = await Promise.all([
      get(`sweeps/${known.id}/failures`, page.signal, SLOW_SECONDS),
      group("Runs that come after it", { after: known.id }, page.signal),
    ]);
    return [failures.length > 0 && card("Failures by cause", failureTable(failures)), after?.element];
  };
  page.show(`Sweep ${shortId(known.id)}`, summary, page.later(drawRest), ...resultCards(page, known.id));
}

/** @param {Page} page */
async function draw(page, known) {
  const sweep = await get(`sweeps/${known.id}`, page.signal, SLOW_SECONDS);
  const unsent = sweep.rows - sweep.submitted;
  const end = sweep.secondsLeft !== null && new Date(Date.now() + 1000 * sweep.secondsLeft).toISOString();
  known.id = sweep.id;
  return [
    heading(nameOf(sweep), actions(page, sweep)),
    h(
      "section.card",
      h(
        "p",
        h("strong", `${count(sweep.finished)} of ${plural(sweep.rows, "row")} finished`),
        unsent > 0 && `; ${count(unsent)} not submitted. Repeat the command to send them.`,
        end && [`. At this pace it ends in ${roughly(sweep.secondsLeft)}`, sweep.secondsLeft >= 60 && [", at ", moment(end)], "."],
      ),
      progress(sweep),
      facts({ Id: h("code", sweep.id), Algorithm: sweep.algorithm, Owner: sweep.owner, Started: moment(sweep.createdAt), "At once, at most": sweep.maxParallel, "Reused results": sweep.reused ? count(sweep.reused) : null }),
    ),
    h("div.tiles", statusTiles(sweep.statuses, { sweep: sweep.id, latest: true })),
  ];
}

/**
 * @param {Page} page
 * @param {Api.SweepSummary} sweep
 */
function actions(page, sweep) {
  const handle = async (action, verb, fields = {}) => {
    const { done, refusals } = await postAll(action, { sweep: sweep.id }, fields);
    if (refusals.length) throw new Error(`${verb} ${plural(done, "run")}, but not ${count(refusals.length)}: ${refusals[0]}`);
    return `${verb} ${plural(done, "run")}.`;
  };
  const save = (label, format) => page.action(label, () => download(`results?sweep=${sweep.id}&format=${format}`, `results-${shortId(sweep.id)}.${format}`));
  const mayChange = page.holds(sweep.owner === page.user.name ? "submitter" : "operator", sweep.algorithm);
  const [unsuccessful, unfinished] = [sweep.statuses.failed + sweep.statuses.cancelled, sweep.submitted - sweep.finished];
  const name = sweep.name ? `sweep ${sweep.name}` : `sweep ${shortId(sweep.id)}`;
  const askToCancel = async () => {
    const { waiting } = (await get(`runs/counts?after=${sweep.id}&status=waiting`, page.signal)).statuses;
    const others = waiting ? ` ${plural(waiting, "run")} would come after it, and will fail unless submitted with --despite-failures.` : "";
    return `Cancel ${plural(unfinished, "unfinished row")} of ${name}, and the runs below them?${others}`;
  };
  const remove = () => handle("delete", "Deleted").then(() => page.leaveFor("#/sweeps"));
  const changes = [
    unsuccessful > 0 &&
      page.action(`Retry ${plural(unsuccessful, "row")}`, () => handle("retry", "Retried"), { question: `Run the failed and cancelled rows of ${name} again?`, kind: "primary", key: "retry" }),
    unfinished > 0 && page.action("Cancel sweep", (fields) => handle("cancel", "Cancelled", fields), { question: askToCancel, fields: REASON, kind: "danger", key: "cancel" }),
    unfinished === 0 && sweep.submitted > 0 && page.action("Delete", remove, { question: `Delete ${name} for good, with all of its results?`, kind: "danger", key: "delete", rechecks: true }),
  ];
  return [save("Download CSV", "csv"), save("Excel", "xlsx"), save("JSON Lines", "jsonl"), mayChange && changes];
}

/** @param {Api.FailureGroup[]} failures */
function failureTable(failures) {
  return table("Failures", failures, {
    Count: (failure) => h("strong", count(failure.count)),
    Cause: (failure) => failure.cause,
    Rows: (failure) => [failure.examples.map((each, index) => [index > 0 && ", ", runLink(each.id, each.row)]), failure.count > failure.examples.length && ", …"],
  });
}

const roughly = (seconds) => (seconds < 60 ? "less than a minute" : `about ${duration(seconds)}`);
const nameOf = (sweep) => sweep.name ?? `Sweep ${shortId(sweep.id)}`;

/** @param {Api.SweepSummary} sweep */
function progress(sweep) {
  const parts = ["completed", "failed", "cancelled", "running"].map((status) => [status, sweep.statuses[status]]);
  return bar(parts, sweep.rows, `${count(sweep.finished)} of ${count(sweep.rows)} finished`);
}
