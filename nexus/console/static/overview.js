// The first page: what needs attention, and then how the runs are doing.

import { SLOW_SECONDS, get } from "./api.js";
import { attention } from "./attention.js";
import { depthChart, throughputChart } from "./charts.js";
import { h } from "./dom.js";
import { card, duration, empty, heading, statusTiles } from "./parts.js";
import { sweepTable } from "./sweeps.js";

const PERIODS = { 10: "10 minutes", 60: "Hour", 360: "6 hours", 1440: "Day" };

/** @param {import("./page.js").Page} page */
export async function overview(page) {
  const minutes = Object.hasOwn(PERIODS, page.query.get("minutes")) ? page.query.get("minutes") : "60";
  const choices = Object.entries(PERIODS).map(([value, name]) =>
    h("a.choice", { href: `#/?minutes=${value}`, "aria-current": value === minutes && "true" }, name),
  );
  // Counting a long backlog is slow, and must not keep a warning from the screen.
  page.show("Overview", heading("Overview", choices), await page.live(() => attention(page)), page.later(() => draw(page.signal, minutes)));
}

async function draw(signal, minutes) {
  const activity = await get(`activity?minutes=${minutes}`, signal);
  // The server's clock decides where the period starts, as it does for the charts.
  const period = { finishedSince: activity.start };
  const [open, ended, sweeps, runs] = await Promise.all([
    get("runs/counts?status=waiting&status=running", signal, SLOW_SECONDS),
    get(`runs/counts?${new URLSearchParams(period)}`, signal, SLOW_SECONDS),
    get("sweeps?limit=5", signal, SLOW_SECONDS),
    get("runs?limit=1", signal),
  ]);
  const last = `last ${PERIODS[minutes].toLowerCase()}`;
  const [{ waiting, running }, { completed, failed, cancelled }] = [open.statuses, ended.statuses];
  const tiles = h(
    "div.tiles",
    statusTiles({ waiting, running }, {}, { isExact: open.exact }),
    statusTiles({ completed, failed, cancelled }, period, { isExact: ended.exact, period: `, ${last}` }),
  );
  if (!runs.items.length) {
    const form = h("a", { href: "#/templates" }, "a template's form");
    return [tiles, empty("Nothing has run yet", "Start a run from ", form, ", or with ", h("code", "nexus submit ALGORITHM"), ".")];
  }
  const step = duration(activity.stepSeconds);
  return [
    tiles,
    h(
      "div.pair",
      card(`Runs that ended, per ${step}`, throughputChart(activity, `No run ended in the ${last}`)),
      card(`The most runs at once, per ${step}`, depthChart(activity, `No sample in the ${last} found a run waiting or running`)),
    ),
    sweeps.items.length > 0 && card("Latest sweeps", sweepTable(sweeps.items)),
  ];
}
