"""A moment, as it is given to a flag."""

import re
from datetime import UTC, datetime, timedelta

from nexus.errors import InvalidRequest
from nexus.templates.units import parse_duration


def is_span(text: str) -> bool:
    """Whether it is counted from now, and so gives another moment at each call."""
    return text.endswith(("s", "m", "h", "d"))


def moment_of(flag: str, text: str, *, is_past: bool = False) -> datetime:
    """A local time, or a span from now."""
    sign = -1 if is_past else 1
    try:
        if days := re.fullmatch(r"([0-9]+)d", text):
            return datetime.now(UTC) + sign * timedelta(days=int(days[1]))
        if is_span(text):
            return datetime.now(UTC) + sign * timedelta(seconds=parse_duration(text))
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        span = "an age" if is_past else "a delay"
        raise InvalidRequest(
            f"{flag} takes a time such as 2027-01-31T18:00, or {span} such as 90m, not {text!r}."
        ) from None
