// A run's whole log. All of it is kept and searched, and one page of lines at a time is shown.

import { download, eventsSince, isLasting, sleep } from "./api.js";
import { h, patch } from "./dom.js";
import { block, card, count, pageButton, plural } from "./parts.js";
import { screen } from "./terminal.js";

const PAGE_LINES = 1000;
const MAX_LINE = 2000;
const POLL_MILLISECONDS = 700;
const DRAW_MILLISECONDS = 300;

/** @param {import("./page.js").Page} page */
export function logCard(page, id) {
  const write = screen();
  const lines = write("");
  const [output, status, paging] = [block("", "Log"), h("p.muted", { id: "log-status" }), h("div.actions")];
  const search = h("input", { type: "search", "aria-label": "Search the log", placeholder: "Search the log", oninput: () => show(search.value ? 0 : null) });
  let start = null; // This is the first line of the page, or null to follow the end.
  let [state, marked] = ["Waiting for output.", null];
  output.classList.add("log");

  function show(first, line = null) {
    [start, marked] = [first, line];
    draw();
    if (line === null) output.scrollTop = start === null ? output.scrollHeight : 0;
    else output.scrollTop = output.querySelector(".marked").offsetTop - output.clientHeight / 2;
  }

  function showAround(number) {
    search.value = "";
    show(Math.max(0, number - PAGE_LINES / 2), number);
    output.focus();
  }

  function draw() {
    const [wanted, size] = [fold(search.value), lines.length - (lines.at(-1) ? 0 : 1)];
    const matches = wanted ? lines.flatMap((line, number) => (fold(line).includes(wanted) ? [number] : [])) : null;
    const total = matches ? matches.length : size;
    const first = Math.max(0, Math.min(start ?? total, total - PAGE_LINES));
    const numbers = Array.from({ length: Math.min(PAGE_LINES, total) }, (_, index) => (matches ? matches[first + index] : first + index));
    const isAtEnd = output.scrollTop + output.clientHeight >= output.scrollHeight - 8;
    const row = (number) =>
      h(
        `span.line.${number === marked ? "marked" : ""}`,
        { "data-number": number + 1 },
        matches && h("button.quiet", { onclick: () => showAround(number), "aria-label": `Go to line ${number + 1}` }),
        excerpt(lines[number], wanted),
        "\n",
      );
    patch(output, numbers.map(row));
    output.hidden = !total;
    if (isAtEnd && start === null) output.scrollTop = output.scrollHeight;
    const range = total > PAGE_LINES && `, of which ${count(first + 1)} to ${count(first + PAGE_LINES)} are shown`;
    patch(status, size > 0 && [matches ? plural(total, "matching line") : plural(size, "line"), range, ". "], state);
    const go = (label, to, isOpen) => pageButton(label, isOpen, () => show(to));
    const hasLater = first + PAGE_LINES < total;
    const moves = [go("Start", 0, first > 0), go("Earlier", Math.max(0, first - PAGE_LINES), first > 0), go("Later", first + PAGE_LINES, hasLater), go("End", null, start !== null)];
    patch(paging, total > PAGE_LINES && moves, size > 0 && page.action("Download log", () => download(`runs/${id}/logs`, `${id}.log`)));
    search.hidden = !size;
  }

  async function follow() {
    for (let lastId = "", drawnAt = 0, hasNews = false; !page.signal.aborted; ) {
      let events = [];
      const earlier = state;
      try {
        if (!document.hidden || !lastId) events = await eventsSince(`runs/${id}/logs?follow=true`, lastId, page.signal);
        state = lines.length > 1 || lines[0] ? "Live." : "Waiting for output.";
      } catch (error) {
        if (page.signal.aborted) return;
        state = isLasting(error) ? error.message : `${error.message} Trying again.`;
        if (isLasting(error)) return draw();
      }
      const pieces = events.filter((event) => event.data && event.event !== "end").map((event) => JSON.parse(event.data));
      for (const piece of pieces) write(piece);
      lastId = events.findLast((event) => event.id)?.id ?? lastId;
      if (events.some((event) => event.event === "end")) {
        state = lines.length > 1 || lines[0] ? "" : "It wrote nothing.";
        return draw();
      }
      if (pieces.length) state = "Reading…";
      hasNews ||= pieces.length > 0 || state !== earlier;
      if (hasNews && (!pieces.length || performance.now() > drawnAt + DRAW_MILLISECONDS)) {
        draw();
        [drawnAt, hasNews] = [performance.now(), false];
      }
      await sleep(pieces.length ? 30 : POLL_MILLISECONDS, page.signal);
    }
  }

  draw();
  follow();
  return card("Log", h("div.heading", search, paging), status, output);
}

// İ is the one letter that grows longer in lower case, which would shift the mark.
const fold = (text) => text.replaceAll("İ", "i").toLowerCase();

/** Returns the line with its first match marked. Of a very long line it returns only the part around that. */
function excerpt(line, wanted) {
  const at = wanted ? fold(line).indexOf(wanted) : 0;
  const from = Math.max(0, at - MAX_LINE / 2);
  const rest = line.length - from - MAX_LINE;
  const end = [line.slice(at + wanted.length, from + MAX_LINE), rest > 0 && h("span.muted", ` … and ${plural(rest, "more character")}`)];
  return wanted ? [from > 0 && "… ", line.slice(from, at), h("mark", line.slice(at, at + wanted.length)), end] : end;
}
