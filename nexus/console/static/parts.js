// Pieces that several pages share.

import { h } from "./dom.js";
import { parseExactly } from "./numbers.js";

export const STATUSES = { waiting: "Waiting", running: "Running", completed: "Completed", failed: "Failed", cancelled: "Cancelled" };

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const badge = (text, tone) => h(`span.badge.${tone}`, text);
/** @type {(run: {status: string, stage: string}) => any} */
export const statusBadge = ({ status, stage }) => h(`span.badge.${status}`, { title: `Its stage is ${stage}` }, STATUSES[status]);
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

/** Returns a number of runs as a link to the list of just those runs. */
export const figure = (amount, filters, isExact = true) => h("a.figure", { href: runsAddress(filters) }, count(amount) + (isExact ? "" : "+"));

/**
 * Builds a table. `columns` maps each heading to the function that fills its cell. On a narrow screen rows become cards.
 * @template T
 * @param {string} label
 * @param {T[]} items
 * @param {Record<string, (item: T) => any>} columns
 * @param {(name: string) => any} [header] Builds a column's `th`.
 */
export function table(label, items, columns, header = (name) => h("th", { scope: "col" }, name)) {
  const entries = Object.entries(columns);
  const row = (item) => h("tr", entries.map(([name, cell]) => h("td", { "data-label": name }, cell(item))));
  const head = h("tr", entries.map(([name]) => header(name)));
  return h("div.table", h("table", { "aria-label": label }, h("thead", head), h("tbody", items.map(row))));
}

/** Returns a button that turns a page. At the last page it is not disabled outright, which would take the focus from it. */
export const pageButton = (label, isOpen, turn) => h("button.repeats", { "aria-disabled": !isOpen && "true", onclick: () => isOpen && turn() }, label);

export function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value !== null && value !== undefined && value !== false);
  return h("dl", known.map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

/** Returns a tile for each status in `counts`, which links to the runs that match `filters` and have that status. */
export function statusTiles(counts, filters, { isExact = true, period = "" } = {}) {
  const tile = ([status, amount]) =>
    h(`a.tile.${status}`, { href: runsAddress({ ...filters, status }) }, h("span", STATUSES[status], period), h("strong.figure", count(amount) + (isExact ? "" : "+")));
  return Object.entries(counts).map(tile);
}

export function inUnits(size, base = 1000) {
  const names = base === 1000 ? ["B", "kB", "MB", "GB", "TB"] : ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(names.length - 1, Math.floor(Math.log(Math.max(size, 1)) / Math.log(base) + 1e-9));
  return `${(size / base ** power).toLocaleString("en", { maximumFractionDigits: 2 })} ${names[power]}`;
}

/** Makes a file's link relative. It names the server's public address, but the page may load only from its own origin. */
export const ownAddress = (uri) => uri.slice(uri.lastIndexOf("data/v1/files/"));

export function duration(seconds) {
  if (seconds < 10) return `${Math.max(0, seconds).toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} days`;
}

export function between(start, end) {
  return duration(((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000);
}

export function moment(text) {
  if (!text) return null;
  const date = new Date(text);
  const isToday = date.toDateString() === new Date().toDateString();
  const shown = date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "medium", hourCycle: "h23" });
  return h("time", { datetime: text, title: text }, shown);
}

/** Returns a stacked bar. `parts` are pairs of a tone and an amount. */
export function bar(parts, total, label) {
  let start = 0;
  const pieces = parts.map(([tone, amount]) => {
    const width = total ? (100 * amount) / total : 0;
    start += width;
    return h(`rect.${tone}`, { x: start - width, width, height: 1 });
  });
  return h("svg.bar", { viewBox: "0 0 100 1", preserveAspectRatio: "none", role: "img", "aria-label": label }, pieces);
}

/** Indents JSON without rounding its numbers. Other text is returned as it is. */
export function pretty(text, pick = (value) => value) {
  try {
    return JSON.stringify(pick(parseExactly(text)), null, 2);
  } catch {
    return text;
  }
}
