"""Renders output as a terminal would leave it: without colours, and with a progress bar in its last state."""

import re

REACH_LINES = 100  # The cursor may go up by at most this many lines.
MAX_LINE = 1 << 16  # A longer line is passed on in parts, as a terminal would wrap it.
MAX_COLUMN = 1000

_COLOURS = re.compile(r"\x1b\[[0-9;:]*m")
_CODE = re.compile(
    r"\x1b\[(?P<count>[0-?]{0,64})[ -/]?(?P<action>[@-~])"
    r"|\x1b[\]PX^_][^\x07\x1b\n]{0,4096}(?:\x07|\x1b\\)"
    r"|\x1b[ -/]{0,4}[0-~]"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]"
)
_UNFINISHED_CODE = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]?|[\]PX^_][^\x07\x1b\n]{0,4096}\x1b?|[ -/]{0,4})\Z")


class Screen:
    """Follows the codes that move the cursor or erase a line, and drops all others.

    Clearing the screen is dropped too, since a log is read for what came before.
    """

    def __init__(self) -> None:
        self._lines = [""]
        self._row = self._column = 0
        self._unfinished = ""

    @property
    def current_line(self) -> str:
        return self._lines[self._row]

    def feed(self, piece: str, reach: int = REACH_LINES) -> str:
        """Return the text that is now final: the lines that are more than `reach` above the cursor."""
        text = self._unfinished + piece
        cut = _UNFINISHED_CODE.search(text)
        self._unfinished = cut[0] if cut else ""
        text, position = _COLOURS.sub("", text.removesuffix(self._unfinished)), 0
        for code in _CODE.finditer(text):
            self._write(text[position : code.start()])
            count = code["count"] or "0"
            self._obey(code["action"] or code[0], int(count) if count.isdecimal() else 0)
            position = code.end()
        self._write(text[position:])
        is_too_long = self._column > MAX_LINE
        count = self._row if is_too_long else max(0, self._row - reach)
        final = "".join(f"{line}\n" for line in self._lines[:count])
        del self._lines[:count]
        self._row -= count
        if is_too_long:
            final += self._lines[0][: self._column]
            self._lines[0], self._column = self._lines[0][self._column :], 0
        return final

    def rest(self) -> str:
        """Return the text that is left when the output has ended."""
        return "\n".join(self._lines)

    def _write(self, text: str) -> None:
        for index, part in enumerate(text.split("\n")):
            if index:
                self._row, self._column = self._row + 1, 0
                if self._row == len(self._lines):
                    self._lines.append("")
            if part:
                line, start = self.current_line, self._column
                self._column += len(part)
                self._lines[self._row] = line[:start].ljust(start) + part + line[self._column :]

    def _obey(self, action: str, count: int) -> None:
        steps, line = min(count or 1, MAX_COLUMN), self.current_line
        match action:
            case "\r" | "G":
                self._column = steps - 1
            case "\b" | "D":
                self._column = max(0, self._column - steps)
            case "C":
                self._column = max(self._column, min(self._column + steps, MAX_COLUMN))
            case "A" | "F":
                self._row = max(0, self._row - steps)
            case "B" | "E":
                self._row = min(len(self._lines) - 1, self._row + steps)
            case "K" if count == 1:
                self._lines[self._row] = line[self._column + 1 :].rjust(len(line))
            case "K":
                self._lines[self._row] = "" if count else line[: self._column]
        if action in ("E", "F"):
            self._column = 0


def as_shown(output: str) -> str:
    screen = Screen()
    pieces = (output[start : start + MAX_LINE] for start in range(0, len(output), MAX_LINE))
    return "".join(map(screen.feed, pieces)) + screen.rest()
