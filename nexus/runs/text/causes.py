"""Sums up in one line what went wrong with a run."""

import re

from nexus.runs.outcomes import FATAL_ERROR, LIMIT_EXCEEDED
from nexus.runs.text.terminal import as_shown

OUTPUT_HEADING = "Its output ended:\n"
MAX_LINE = 500
MAX_EXCEPTION_LINES = 15


def last_line(output: str) -> str:
    """Return the last line that has a letter or a digit in it, as a terminal would leave it."""
    lines = as_shown(output).splitlines()
    return next((line.strip()[:MAX_LINE] for line in reversed(lines) if re.search(r"[^\W_]", line)), "")


def error_line(output: str, exit_code: int | None) -> str:
    """Return the line of the output that names the error.

    An uncaught Python exception gives exit code 1, and its message may go on for several lines.
    """
    lines = as_shown(output).splitlines()[-MAX_EXCEPTION_LINES:]
    last_frame = max((at for at, line in enumerate(lines) if line.startswith('  File "')), default=len(lines))
    heading = next((line for line in lines[last_frame:] if not line.startswith(" ")), "")
    return heading[:MAX_LINE] if exit_code == 1 and re.match(r"[\w.]+: \S", heading) else last_line(output)


def gist_of(cause: str | None, details: str | None, kind: str | None) -> str:
    """Return the cause on one line.

    For a stored exit, the cause may be only upstream's text, and the details say more.
    """
    cause = (cause or "").strip()
    is_exit = kind in ("fatal-exit", "retries-used-up") and cause.startswith((FATAL_ERROR, LIMIT_EXCEEDED))
    own_line = is_exit and last_line((details or "").rpartition(OUTPUT_HEADING)[2])
    return own_line or as_shown(cause.partition("\n")[0])
