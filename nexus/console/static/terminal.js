// Renders output as a terminal would leave it. The rules are those of `nexus logs`, in runs/terminal.py.

const MAX_CHARACTERS = 500_000;
const MAX_COLUMN = 1000;
const COLOURS = /\x1b\[[0-9;:]*m/g;
const CODE = /\x1b\[([0-?]{0,64})[ -/]?([@-~])|\x1b[\]PX^_][^\x07\x1b\n]{0,4096}(?:\x07|\x1b\\)|\x1b[ -/]{0,4}[0-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]/g;
const UNFINISHED_CODE = /\x1b(?:\[[0-?]{0,64}[ -/]?|[\]PX^_][^\x07\x1b\n]{0,4096}\x1b?|[ -/]{0,4})$/;

/** Returns a function that takes the next piece of output, and returns the end of the text so far. */
export function screen() {
  const lines = [""];
  let [row, column, unfinished] = [0, 0, ""];

  function write(text) {
    text.split("\n").forEach((part, index) => {
      if (index) [row, column] = [row + 1, 0];
      const line = (lines[row] ??= "");
      if (part) lines[row] = line.slice(0, column).padEnd(column) + part + line.slice((column += part.length));
    });
  }

  function obey(action, count) {
    const [steps, line] = [Math.min(count || 1, MAX_COLUMN), lines[row]];
    if ("\rGEF".includes(action)) column = action === "G" ? steps - 1 : 0;
    if ("\bD".includes(action)) column = Math.max(0, column - steps);
    if (action === "C") column = Math.max(column, Math.min(column + steps, MAX_COLUMN));
    if ("AF".includes(action)) row = Math.max(0, row - steps);
    if ("BE".includes(action)) row = Math.min(lines.length - 1, row + steps);
    if (action === "K") lines[row] = count === 1 ? line.slice(column + 1).padStart(line.length) : line.slice(0, count ? 0 : column);
  }

  function forgetTheStart() {
    let excess = lines.reduce((sum, line) => sum + line.length + 1, 0) - MAX_CHARACTERS;
    let count = 0;
    while (excess > 0 && count < row) excess -= lines[count++].length + 1;
    lines.splice(0, count);
    row -= count;
    if (excess > 0) [lines[0], column] = [lines[0].slice(excess), Math.max(0, column - excess)];
  }

  return (piece) => {
    const whole = unfinished + piece;
    unfinished = whole.match(UNFINISHED_CODE)?.[0] ?? "";
    const text = whole.slice(0, whole.length - unfinished.length).replaceAll(COLOURS, "");
    let position = 0;
    for (const code of text.matchAll(CODE)) {
      write(text.slice(position, code.index));
      obey(code[2] ?? code[0], /^\d+$/.test(code[1]) ? Number(code[1]) : 0);
      position = code.index + code[0].length;
    }
    write(text.slice(position));
    forgetTheStart();
    return lines.join("\n");
  };
}
