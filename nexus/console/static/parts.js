// Pieces that several pages share.

import { h } from "./dom.js";

export const FAILURES = ["FAILED", "SCHEDULING_FAILED", "DEADLINE_EXCEEDED"];
export const STAGES = {
  BUFFERED: ["Waiting", "waiting"],
  RUNNING: ["Running", "running"],
  COMPLETED: ["Completed", "completed"],
  FAILED: ["Failed", "failed"],
  SCHEDULING_FAILED: ["Could not start", "failed"],
  DEADLINE_EXCEEDED: ["Limit exceeded", "failed"],
  CANCELLED: ["Cancelled", "cancelled"],
};

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const badge = (text, tone) => h(`span.badge.${tone}`, text);
export const stageBadge = (stage) => h(`span.badge.${STAGES[stage][1]}`, { title: stage }, STAGES[stage][0]);
export const shortId = (id) => id.slice(0, 13);
export const runLink = (id, text) => h("a", { href: `#/runs/${id}` }, text ?? h("code", shortId(id)));
export const card = (title, ...content) => h("section.card", h("h2", title), content);
export const block = (text, label) => h("pre", { tabindex: 0, role: "group", "aria-label": label }, text);
export const heading = (title, ...actions) => h("div.heading", h("h1", title), h("div.actions", actions));
export const empty = (title, ...hint) => h("div.empty", h("strong", title), hint.length > 0 && h("p", hint));
export const problems = (texts) => texts.map((text) => h("p.notice.bad", text));

export function runsAddress(filters) {
  const pairs = Object.entries(filters).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  return `#/runs?${new URLSearchParams(pairs)}`;
}

/** Builds a table. `columns` maps each heading to the function that fills its cell. On a narrow screen rows become cards. */
export function table(label, items, columns) {
  const entries = Object.entries(columns);
  const row = (item) => h("tr", entries.map(([name, cell]) => h("td", { "data-label": name }, cell(item))));
  const head = h("tr", entries.map(([name]) => h("th", { scope: "col" }, name)));
  return h("div.table", h("table", { "aria-label": label }, h("thead", head), h("tbody", items.map(row))));
}

export function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value !== null && value !== undefined && value !== false);
  return h("dl", known.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

export function tiles(entries) {
  const tile = ([label, value, href, tone]) => h(`a.tile.${tone ?? ""}`, { href }, h("span", label), h("strong", value));
  return h("div.tiles", entries.map(tile));
}

export function span(seconds) {
  if (seconds < 10) return `${Math.max(0, seconds).toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

export function between(start, end) {
  return span(((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000);
}

export function moment(text) {
  if (!text) return null;
  const date = new Date(text);
  const isToday = date.toDateString() === new Date().toDateString();
  const shown = date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "medium", hourCycle: "h23" });
  return h("time", { datetime: text, title: text }, shown);
}

/** `parts` are pairs of a tone and an amount. */
export function bar(parts, total, label) {
  let start = 0;
  const pieces = parts.map(([tone, amount]) => {
    const width = total ? (100 * amount) / total : 0;
    start += width;
    return h(`rect.${tone}`, { x: start - width, width, height: 1 });
  });
  return h("svg.bar", { viewBox: "0 0 100 1", preserveAspectRatio: "none", role: "img", "aria-label": label }, pieces);
}

/** Indents JSON without parsing its numbers, which would round them. Other text is returned as it is. */
export function pretty(text, pick = (value) => value) {
  const keepDigits = (_, value, context) => (typeof value === "number" && context ? JSON.rawJSON(context.source) : value);
  try {
    return JSON.stringify(pick(JSON.parse(text, keepDigits)), null, 2);
  } catch {
    return text;
  }
}
