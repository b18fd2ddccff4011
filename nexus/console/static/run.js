// A run's page.

import { download, get, post, postAll, send } from "./api.js";
import { h } from "./dom.js";
import { logCard } from "./log.js";
import { codeCard, filesCard, reportsCard } from "./outputs.js";
import { REASON } from "./page.js";
import { badge, between, block, card, count, duration, facts, heading, inUnits, moment, plural, pretty, runLink, runsAddress, shortId, statusBadge, table } from "./parts.js";
import { relativesOf } from "./relatives.js";
import { timeOf } from "./runs.js";
import { screen } from "./terminal.js";

const MAX_SHOWN_BYTES = 200_000;
const MAX_POINTS = 400;
const SETTLED_MILLISECONDS = 15_000; // Even a finished run may be retried, or get a line in its history.
const EXTENSIONS = { json: "json", jsonl: "jsonl", "x-ndjson": "jsonl", csv: "csv", plain: "txt", html: "html", xml: "xml", png: "png", jpeg: "jpg", pdf: "pdf", zip: "zip" };

/** @typedef {import("./page.js").Page} Page */

/** @param {Page} page */
export async function runPage(page, name) {
  const known = {}; // This caches what never changes once it exists.
  const summary = await page.live(() => draw(page, known.id ?? name, known), () => Date.now() < known.settledUntil);
  page.show(`Run ${shortId(known.id)}`, summary, logCard(page, known.id));
}

/** @param {Page} page */
async function draw(page, name, known) {
  const { signal } = page;
  const text = await send(`runs/${name}`, { signal });
  /** @type {Api.RunDetail} */
  const run = JSON.parse(text);
  const [why, relatives, files, reports] = await Promise.all([
    get(`runs/${run.id}/why`, signal),
    relativesOf(run, signal),
    get(`runs/${run.id}/files`, signal),
    get(`runs/${run.id}/reports?sample=${MAX_POINTS}`, signal),
  ]);
  known.id = run.id;
  if (run.resultStored) known.result ??= await send(`runs/${run.id}/result`, { signal, read: startOf });
  const isSettled = run.finished && run.attempts.every((each) => each.endedAt) && relatives.isSettled;
  known.settledUntil = isSettled ? Date.now() + SETTLED_MILLISECONDS : 0;
  const parameters = run.parameters ? block(pretty(text, (all) => all.parameters), "Parameters") : h("p", h("a", { href: run.payloadUri }, "They are large: download them"));
  return [
    heading([h("span", run.algorithm), statusBadge(run)], actions(page, run, known)),
    h("div.stack", run.error && failure(run), !run.finished && h(`p.notice.${run.status}`, h("span", run.status === "waiting" && h("strong", "Why: "), why.answer))),
    h("section.card", particulars(run)),
    h("div.stack", known.stack && !run.finished && card("Stack", block(known.stack, "Stack")), reportsCard(run.reported, reports.items)),
    h("div.pair", card("Parameters", parameters), card("Result", result(page, run, known.result))),
    h("div.stack", relatives.cards),
    h("div.stack", filesCard(files.items), codeCard(run.code)),
    h("div.pair", card("Timeline", timeline(run)), card("Attempts", attempts(run), placement(why))),
  ];
}

/**
 * @param {Page} page
 * @param {Api.RunDetail} run
 */
function actions(page, run, known) {
  if (!run.mayChange) return null;
  const name = `run ${shortId(run.id)} of ${run.algorithm}`;
  // With a key, a button that was Cancel never becomes Delete under the pointer.
  const action = (label, act, options = {}) => page.action(label, act, { ...options, key: label });
  const handle = async (verb) => {
    const { refusals } = await postAll(verb, { ids: [run.id] });
    if (refusals.length) throw new Error(refusals[0]);
  };
  const again = run.parameters && h("a.choice", { href: `#/templates/${run.algorithm}?like=${run.id}` }, "Run again with changes");
  if (!run.finished) {
    const cancel = async ({ reason }) => {
      const { status } = await post(`runs/${run.id}/cancel`, { reason });
      return status !== "cancelled" && `The run had already ended: it is ${status}.`;
    };
    const readStack = async () => {
      known.stack = (await post(`runs/${run.id}/stack`, {}, { seconds: 20 })).stack;
    };
    const requeue = ({ reason }) => post(`runs/${run.id}/requeue`, { reason }).then(() => null);
    const mayRequeue = run.status === "running" && !run.attempts.at(-1).endedAt && !run.attempts.at(-1).interruption;
    return [
      again,
      mayRequeue && action("Requeue", requeue, { question: `Stop ${name}, and put it back in its queue?`, fields: REASON }),
      Boolean(run.code.function) && run.status === "running" && action("Show stack", readStack),
      run.held && page.holds("operator", run.algorithm) && action("Release", () => handle("release"), { kind: "primary" }),
      action("Cancel run", cancel, { question: async () => `Cancel ${name}? ${await impactOf(run, page.signal)}`, fields: REASON, kind: "danger" }),
    ];
  }
  const retry = async () => page.leaveFor(`#/runs/${(await post(`runs/${run.id}/retry`)).id}`);
  const remove = () => handle("delete").then(() => page.leaveFor("#/runs"));
  return [
    again,
    run.retriedBy ? h("a.choice", { href: `#/runs/${run.retriedBy}` }, "See its retry") : action("Retry", retry, { kind: "primary" }),
    action("Delete", remove, { question: `Delete ${name} for good, with its result and its log?`, kind: "danger" }),
  ];
}

async function impactOf(run, signal) {
  const { descendants, dependents, exact } = await get(`runs/${run.id}/impact`, signal);
  const atLeast = exact ? "" : "at least ";
  const sentences = [
    descendants > 0 && `That also cancels ${atLeast}${plural(descendants, "unfinished run")} below it.`,
    dependents > 0 && `That fails ${atLeast}${plural(dependents, "run")} that would have come after it.`,
  ];
  return sentences.filter(Boolean).join(" ") || "No other run that you can see depends on it.";
}

/** @param {Api.RunDetail} run */
function failure({ error, errorGist, status }) {
  const [cause, details] = [error.cause, error.details].map((text) => text && screen()(text).join("\n"));
  // A cause that is only the protocol's fixed text says less than the line which was taken from the output.
  const more = cause.startsWith(errorGist) && cause.slice(errorGist.length).trim();
  return h(`section.card.failure.${status}`, h("h2", errorGist), more ? h("p.muted", more) : null, details && block(details, "Details"));
}

/** @param {Api.RunDetail} run */
function particulars(run) {
  const linked = (id) => id && runLink(id);
  const filter = (name) => run[name] && h("a", { href: runsAddress({ [name]: run[name] }) }, run[name]);
  return facts({
    Id: h("code", run.id),
    Stage: run.stage,
    Queue: filter("queue"),
    Priority: run.priority || null,
    Shard: run.shard,
    Tag: filter("tag"),
    Sweep: run.sweep && h("a", { href: `#/sweeps/${run.sweep}` }, `Row ${count(run.row)}`),
    Schedule: run.schedule && [h("a", { href: `#/schedules/${run.schedule}` }, run.schedule), h("small", `for ${run.scheduledTime}`)],
    Submitter: run.submittedBy,
    Received: moment(run.receivedAt),
    "Not before": moment(run.notBefore),
    Time: timeOf(run),
    "CPU time": run.cpuSeconds !== null && duration(run.cpuSeconds),
    "Peak memory": run.peakMemoryBytes && inUnits(run.peakMemoryBytes),
    "Retry of": linked(run.retryOf),
    "Reuses the result of": linked(run.memoOf),
  });
}

/** @param {Api.RunDetail} run */
function result(page, run, start) {
  if (run.resultStored) {
    const save = page.action("Download", () => download(`runs/${run.id}/result`, `${run.algorithm}-${shortId(run.id)}.${start.extension}`));
    return [
      start.isText ? block(pretty(start.text), "Result") : h("p.muted", "It is not text."),
      h("div.actions", start.isCut && h("span.muted", "Only its start is shown."), save),
    ];
  }
  if (run.resultUri) return [h("p.muted", "The algorithm put it at:"), block(run.resultUri, "Address")];
  return h("p.muted", run.finished ? "It returned none." : "None yet.");
}

/** @param {Response} response */
async function startOf(response) {
  const [reader, chunks] = [response.body.getReader(), []];
  let size = 0;
  while (size <= MAX_SHOWN_BYTES) {
    const { value, done } = await reader.read();
    if (done) break;
    chunks.push(value);
    size += value.length;
  }
  await reader.cancel();
  const text = await new Blob(chunks).slice(0, MAX_SHOWN_BYTES).text();
  const isText = !text.includes("\0");
  // An algorithm that uses curl or wget often declares no true type.
  const guess = isText ? (/^\s*[[{]/.test(text) ? "json" : "txt") : "bin";
  const subtype = /[/+]([\w-]+)\s*(;|$)/.exec(response.headers.get("Content-Type"))?.[1].toLowerCase();
  return { text, isText, isCut: size > MAX_SHOWN_BYTES, extension: Object.hasOwn(EXTENSIONS, subtype) ? EXTENSIONS[subtype] : guess };
}

/** @param {Api.RunDetail} run */
function timeline(run) {
  const entry = ({ at, message }) => h("li", h("span.muted.whole", moment(at), h("small", `+${between(run.receivedAt, at)}`)), h("span", message));
  return h("ol.timeline", run.history.map(entry));
}

/** @param {Api.RunDetail} run */
function attempts(run) {
  if (!run.attempts.length) return h("p.muted", run.finished ? "It had none." : "It has no shard yet.");
  const isUnderWay = (each) => run.status === "running" && each.number === run.attempt;
  return table("Attempts", run.attempts, {
    "No.": (each) => each.number,
    Shard: (each) => [each.shard, each.runner && h("small", "runner ", runLink(each.runner)), each.replicas && h("small", `gang of ${each.replicas}`)],
    State: (each) => [
      each.state === "REMOVED" ? "ended" : each.state.toLowerCase(),
      each.preemptedFor ? h("small", "preempted for ", runLink(each.preemptedFor)) : each.interruption && h("small", each.interruption),
      each.note && h("small", each.note),
    ],
    Started: (each) => moment(each.startedAt),
    Time: (each) => (each.startedAt && (each.endedAt || isUnderWay(each)) ? h("span.whole", between(each.startedAt, each.endedAt)) : null),
  });
}

/** @param {Api.Why} why */
function placement(why) {
  const shards = table("Placement", why.placement, {
    Shard: (shard) => [shard.name, " ", shard.chosen && badge("chosen", "completed")],
    Score: (shard) => shard.total ?? "no fit",
    Why: (shard) =>
      shard.fits
        ? shard.scores.map((score) => `${score.name} ${score.score} × ${score.weight}`).join(", ")
        : shard.filters.flatMap((filter) => filter.refusals.map((each) => `${filter.name}: ${each.reason}`)).join("; "),
  });
  const others = Object.entries(why.otherShards).map(([reason, amount]) => `${reason} (${amount})`);
  const rest = others.length > 0 && h("p", `Other shards: ${others.join("; ")}.`);
  return why.placement.length > 0 && h("details", h("summary", "Why this shard"), shards, rest);
}
