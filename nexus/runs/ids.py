"""Generates run ids, and recognises shortened ones."""

import os
import re
from collections.abc import Iterator

FULL_LENGTH = 36

_BLOCK = 256
_SHORT = re.compile(r"[0-9a-f]{6}[0-9a-f-]{0,29}")
_VARIANTS = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))


def run_ids() -> Iterator[str]:
    """Yield version 4 UUIDs, as the v1 protocol has them.

    The ids of one block share their first four digits, which leaves each 106 random bits of its own. A batch
    of them then lands on one page of the id index, instead of dirtying a page apiece.
    """
    while True:
        prefix = os.urandom(2).hex()
        for digits in os.urandom(16 * _BLOCK).hex(" ", 16).split():
            tail = f"{_VARIANTS[digits[16]]}{digits[17:20]}-{digits[20:]}"
            yield f"{prefix}{digits[4:8]}-{digits[8:12]}-4{digits[13:16]}-{tail}"


def is_short(name: str | None) -> bool:
    """Return whether the name could be the start of an id, rather than a whole one."""
    return bool(name and _SHORT.fullmatch(name))
