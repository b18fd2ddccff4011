"""What went wrong with a run, in one line."""

import re

from nexus.runs.outcomes import FATAL_ERROR, LIMIT_EXCEEDED
from nexus.runs.terminal import as_shown

OUTPUT_HEADING = "Its output ended:\n"
MAX_LINE = 500


def last_line(output: str) -> str:
    """The last line that has a letter or a digit in it, as a terminal would leave it."""
    lines = as_shown(output).splitlines()
    return next((line.strip()[:MAX_LINE] for line in reversed(lines) if re.search(r"[^\W_]", line)), "")


def gist_of(cause: str | None, details: str | None, kind: str | None) -> str:
    """The cause, on one line. A stored exit may have only upstream's text there, and more in its details."""
    cause = (cause or "").strip()
    is_exit = kind in ("fatal-exit", "retries-used-up") and cause.startswith((FATAL_ERROR, LIMIT_EXCEEDED))
    own_line = is_exit and last_line((details or "").rpartition(OUTPUT_HEADING)[2])
    return own_line or as_shown(cause.partition("\n")[0])
