"""Groups failures, so that a thousand of them read as a few causes, each true of its whole group."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

MAX_VARIANTS = 5  # One message has at most this many groups. A number that would make more is left out.
LEFT_OUT = "…"

_NUMBER_OR_ID = re.compile(
    r"([0-9a-f]{8}-[0-9a-f-]{27}(?:-\w+)*|0x[0-9a-fA-F]+|[-+]?[0-9]+(?:[.,][0-9]+)*(?:[eE][-+]?[0-9]+)?)"
)

# This is a cause, split so that its words are at the even positions and its numbers and ids at the odd ones.
_Parts = list[str]


def shared_causes(causes: Iterable[str]) -> dict[str, str]:
    """For each cause, the text of its group.

    Causes with the same words are told apart by the numbers that take few values, such as an HTTP status.
    A number that still differs within a group, such as a row's own, is left out of its text.
    """
    by_words: dict[tuple[str, ...], list[_Parts]] = defaultdict(list)
    for parts in map(_NUMBER_OR_ID.split, set(causes)):
        by_words[tuple(parts[::2])].append(parts)
    shared = {}
    for group in (group for alike in by_words.values() for group in _variants(alike)):
        text = "".join(part[0] if len(set(part)) == 1 else LEFT_OUT for part in zip(*group, strict=True))
        shared.update(dict.fromkeys(map("".join, group), text))
    return shared


def _variants(alike: list[_Parts]) -> list[list[_Parts]]:
    groups = [alike]
    for position in range(1, len(alike[0]), 2):
        finer = [part for group in groups for part in _split_by(position, group)]
        if len(finer) <= MAX_VARIANTS:
            groups = finer
    return groups


def _split_by(position: int, group: list[_Parts]) -> Iterator[list[_Parts]]:
    by_value: dict[str, list[_Parts]] = defaultdict(list)
    for parts in group:
        by_value[parts[position]].append(parts)
    yield from by_value.values()
