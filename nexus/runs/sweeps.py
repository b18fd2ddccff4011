"""What a request may ask of a sweep."""

from enum import StrEnum


class Resume(StrEnum):
    """Says when a request gets the earlier sweep that has its key."""

    ALWAYS = "always"
    UNFINISHED = "unfinished"
    UNCHANGED = "unchanged"  # An unfinished sweep is resumed, but a changed template is a conflict.
