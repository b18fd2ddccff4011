// A sweep's table of parameters and results, and its plot. The server sorts, filters and samples the rows.

import { SLOW_SECONDS, get } from "./api.js";
import { scatterChart } from "./charts.js";
import { h, patch } from "./dom.js";
import { isTabbingThroughRows } from "./lists.js";
import { STATUSES, card, count, empty, ownAddress, pageButton, plural, runLink, statusBadge, table } from "./parts.js";

const PAGE_SIZE = 25;
const SIGNS = { "=": "=", "!=": "≠", "<": "<", "<=": "≤", ">": ">", ">=": "≥", "~": "contains" };

/** @param {import("./page.js").Page} page */
export function resultCards(page, id) {
  const { query, signal } = page;
  /** @type {Api.TableColumn[]} */
  let columns = [];
  const selection = () => new URLSearchParams([...query].filter(([name]) => name === "where" || name === "status"));
  const change = (changes) => {
    page.setQuery({ offset: null, ...changes });
    drawChips();
    for (const part of [rows, plot]) part.refresh().catch((error) => page.report(error));
  };

  const [column, chips] = [h("select", { name: "column" }), h("div.chips")];
  const status = h("select", { onchange: () => change({ status: status.value }) }, options({ "": "Any", ...STATUSES }, query.get("status")));
  const onsubmit = (event) => {
    event.preventDefault();
    const { sign, value } = event.target.elements;
    change({ where: [...new Set([...query.getAll("where"), column.value + sign.value + value.value.trim()])] });
    value.value = "";
  };
  const filters = h(
    "form.filters",
    { onsubmit, role: "search" },
    h("label", "Status", status),
    h("label", "Column", column),
    h("label", "Comparison", h("select", { name: "sign" }, options(SIGNS))),
    h("label", "Value", h("input", { name: "value", required: true })),
    h("button", "Add filter"),
  );
  function drawChips() {
    const remove = (text) => change({ where: query.getAll("where").filter((each) => each !== text) });
    const sort = query.get("sort");
    patch(
      chips,
      query.getAll("where").map((text) => h("button.chip", { onclick: () => remove(text), "aria-label": `Remove the filter: ${text}` }, text)),
      sort && h("button.chip", { onclick: () => change({ sort: null }), "aria-label": "Sort by row again" }, `Sorted by ${sort.replace(/^-/, "")}`),
    );
  }

  async function drawRows() {
    const [sort, offset] = [query.get("sort") ?? "row", Math.max(0, Number(query.get("offset")) || 0)];
    const found = await get(`sweeps/${id}/table?${selection()}&${new URLSearchParams({ sort })}&offset=${offset}&limit=${PAGE_SIZE}`, signal, SLOW_SECONDS);
    if (offset > 0 && offset >= found.total && !found.unread) {
      page.setQuery({ offset: Math.max(0, Math.ceil(found.total / PAGE_SIZE) - 1) * PAGE_SIZE });
      return drawRows();
    }
    const isFirst = !columns.length;
    columns = found.columns;
    rows.isIncomplete = found.unread > 0;
    patch(column, options(byName([...columns, { name: "row" }]), column.value));
    if (isFirst && columns.length) plot.refresh().catch((error) => page.report(error));
    const move = (label, to, isOpen) => pageButton(label, isOpen, () => page.setQuery({ offset: to }) ?? rows.refresh().catch((error) => page.report(error)));
    const shown = found.items.length ? `${count(offset + 1)} to ${count(offset + found.items.length)} of ` : "";
    return [
      h("div.stack", found.unread > 0 && h("p.notice.waiting", `${plural(found.unread, "row")} are still being read. The order and the filters cover only the others.`)),
      found.items.length ? rowTable(found, sort, (next) => change({ sort: next })) : empty(selection().size ? "No row matches" : "It has no rows yet"),
      h(
        "div.actions",
        found.moreColumns && h("span.muted", "Only the first 200 columns are shown. A download has them all."),
        h("span.muted", { id: "rows-shown" }, shown, plural(found.total, "row")),
        found.total > PAGE_SIZE && [move("Previous", Math.max(0, offset - PAGE_SIZE), offset > 0), move("Next", offset + PAGE_SIZE, offset + PAGE_SIZE < found.total)],
      ),
    ];
  }

  async function drawPlot() {
    const numeric = columns.filter((each) => each.numeric);
    const results = numeric.filter((each) => each.name.startsWith("result"));
    if (!results.length && !query.has("y")) return empty("There is nothing to plot yet", "A plot needs results that hold a number.");
    const x = query.get("x") ?? (numeric.find((each) => each.name.startsWith("parameters")) ?? columns.find((each) => !each.name.startsWith("result")))?.name ?? "row";
    const [y, logarithmic] = [query.get("y") ?? results[0].name, query.getAll("log")];
    const choice = (label, name, among, chosen) => h("label", label, h("select", { name }, options(byName(among), chosen)));
    const scale = (name, label) => h("label.switch", h("input", { type: "checkbox", name: "log", value: name, checked: logarithmic.includes(name) }), label);
    const controls = h("form.filters", choice("Plot", "y", numeric, y), scale("y", "Logarithmic y"), choice("Against", "x", [...columns, { name: "row" }], x), scale("x", "Logarithmic x"));
    const draw = async () => {
      const { points, total, unread } = await get(`sweeps/${id}/plot?${selection()}&${new URLSearchParams({ x, y })}`, signal, SLOW_SECONDS);
      plot.isIncomplete = unread > 0;
      const drawn = points.filter((point) => logarithmic.every((name) => typeof point[name] === "string" || point[name] > 0));
      const notes = [
        points.length < total ? `A sample of ${count(points.length)} of ${plural(total, "row")}, with the highest and the lowest.` : `${plural(total, "row")}.`,
        drawn.length < points.length && `${count(points.length - drawn.length)} are 0 or less, and have no place on a logarithmic scale.`,
        "Click a point to open its run.",
      ];
      return drawn.length ? [scatterChart(x, y, drawn, logarithmic), h("small", notes.filter(Boolean).join(" "))] : empty("No row has values that can be plotted");
    };
    return [controls, await showingRefusal(draw)()];
  }

  const rows = page.later(showingRefusal(drawRows), isTabbingThroughRows);
  const plot = page.later(drawPlot);
  plot.onchange = ({ target: { form } }) => {
    const given = new FormData(form);
    page.setQuery({ x: given.get("x"), y: given.get("y"), log: given.getAll("log") });
    plot.refresh().catch((error) => page.report(error));
  };
  drawChips();
  return [card("Results", filters, chips, plot, rows)];
}

/** @param {Api.TablePage} found */
function rowTable({ items, columns }, sort, sortBy) {
  const header = (label) => {
    const name = { Row: "row", Status: "status" }[label] ?? label;
    if (name === "Images" || name === "Why") return h("th", { scope: "col" }, label);
    const direction = sort === name ? "ascending" : sort === `-${name}` ? "descending" : null;
    return h("th", { scope: "col", "aria-sort": direction }, h("button.sort.repeats", { onclick: () => sortBy(sort === name ? `-${name}` : name) }, label));
  };
  const picture = (row, { name, uri }) => h("a", { href: `#/runs/${row.id}` }, h("img.thumbnail", { src: ownAddress(uri), alt: `${name} of row ${row.row}`, loading: "lazy" }));
  const why = (row) => row.error ?? (row.large ? "Its values are too large for the table." : null);
  const cells = columns.map(({ name, numeric }) => [name, (row) => row.cells[name] && cell(row.cells[name], numeric)]);
  return table(
    "Results",
    items,
    {
      Row: (row) => runLink(row.id, count(row.row)),
      Status: statusBadge,
      ...Object.fromEntries(cells),
      ...(items.some((row) => row.images.length) && { Images: (row) => row.images.map((image) => picture(row, image)) }),
      ...(items.some(why) && { Why: (row) => why(row) && h("span.clip.muted.cause", { title: why(row) }, why(row)) }),
    },
    header,
  );
}

/** A number is rounded and never cut, because its exponent is at its end. Its tooltip has every digit. */
function cell(text, mayBeNumber) {
  if (!mayBeNumber || !Number.isFinite(Number(text))) return h("span.clip.cell", { title: text }, text);
  const isLongFraction = text.length > 8 && /[.e]/i.test(text);
  return h("span.whole", { title: text }, isLongFraction ? String(Number(Number(text).toPrecision(6))) : text);
}

/** A filter that the server refuses is explained in its place, where it can be removed. */
const showingRefusal = (draw) => () =>
  draw().catch((error) => {
    if (error.status === 400 || error.status === 413) return h("p.notice.bad", { role: "alert" }, error.message);
    throw error;
  });

const byName = (columns) => Object.fromEntries(columns.map(({ name }) => [name, name]));
const options = (choices, chosen = null) => Object.entries(choices).map(([value, text]) => h("option", { value, selected: value === chosen, "data-key": value }, text));
