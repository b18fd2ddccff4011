// Draws stacked columns over time, and lines. The labels are HTML, so they keep their size however wide the chart is.

import { h } from "./dom.js";
import { count, empty } from "./parts.js";

/** `series` maps each field of a point, which is also its tone, to its name. */
export function chart(activity, series, idleText) {
  const fields = Object.keys(series);
  const highest = Math.max(...activity.points.map((point) => fields.reduce((sum, field) => sum + point[field], 0)));
  if (!highest) return empty(idleText);
  const top = roundedUp(highest);
  const timeAt = (index) =>
    new Date(Date.parse(activity.start) + index * activity.stepSeconds * 1000).toLocaleTimeString([], { timeStyle: "short", hourCycle: "h23" });

  const columns = activity.points.map((point, index) => {
    let level = top;
    const pieces = fields.map((field) => h(`rect.${field}`, { x: index + 0.12, width: 0.76, y: (level -= point[field]), height: point[field] }));
    const tip = document.createElementNS(pieces[0].namespaceURI, "title");
    tip.textContent = `${timeAt(index)}: ${fields.map((field) => `${count(point[field])} ${field}`).join(", ")}`;
    return h("g", tip, h("rect.column", { x: index, width: 1, height: top }), pieces);
  });
  const width = activity.points.length;
  const rules = [0, top / 2, top].map((y) => h("line", { x2: width, y1: y, y2: y }));
  const label = `${Object.values(series).join(", ")} since ${timeAt(0)}. The highest is ${count(highest)}.`;
  return h(
    "figure.chart",
    h("div.scale", [top, top / 2, 0].map((value) => h("span", count(value)))),
    h("svg", { viewBox: `0 0 ${width} ${top}`, preserveAspectRatio: "none", role: "img", "aria-label": label }, rules, columns),
    h("div.times", [0, width / 2, width].map((index) => h("span", timeAt(index)))),
    h("figcaption", fields.map((field) => h(`span.key.${field}`, series[field]))),
  );
}

/** `points` are pairs of a report's number and a value. */
export function lineChart(name, points) {
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const [low, high] = [Math.min, Math.max].map((pick) => pick(...points.map(([, value]) => value)));
  const at = ([number, value]) => `${(100 * (number - first)) / (last - first)} ${high > low ? (100 * (high - value)) / (high - low) : 50}`;
  const short = (value) => String(+value.toPrecision(4));
  const label = `${name}, from ${short(points[0][1])} to ${short(points.at(-1)[1])}`;
  return h(
    "figure.chart",
    h("div.scale", [high, (high + low) / 2, low].map((value) => h("span", short(value)))),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
      [0, 50, 100].map((y) => h("line", { x2: 100, y1: y, y2: y })),
      h("path", { d: `M${points.map(at).join("L")}` }),
    ),
    h("div.times", h("span", `report ${count(first)}`), h("span", count(last))),
    h("figcaption", h("span.key.running", name)),
  );
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return Math.max(2, [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value) * unit);
}
