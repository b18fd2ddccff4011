"""What a request may ask of a sweep."""

from enum import StrEnum


class Resume(StrEnum):
    """When a request gets the earlier sweep that has its key."""

    ALWAYS = "always"
    UNFINISHED = "unfinished"
    UNCHANGED = "unchanged"  # If it is unfinished, but it is a conflict if its template has changed.
