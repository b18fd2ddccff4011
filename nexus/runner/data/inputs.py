"""What a run reads: the files among its parameters, and the results of the runs that it comes after."""

from __future__ import annotations

import json
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from .. import calls
from ..variables import attempt_url
from .files import File
from .results import JSON_TYPE, value_of


def stored_file(sha256: str, name: str, query: str = "") -> File:
    return File.stored(sha256, name, partial(calls.download, f"{attempt_url()}/contents/{sha256}{query}"))


def fetched_path(sha256: str, name: str) -> Any:
    from pathlib import Path

    return Path(os.fspath(stored_file(sha256, name)))


class Inputs(Sequence[Any]):
    """Results that are read from the server a page at a time, so that there can be any number."""

    def __init__(self) -> None:
        self._url = f"{attempt_url()}/inputs"
        # This has the cursor of each page that was read and of the next, which is None after the last page.
        self._cursors: list[str | None] = [""]
        self._starts = [0]  # This has the index of each page's first result.
        self._page: tuple[int, list[dict[str, Any]]] = (-1, [])
        self.has_sweep = False
        self._read(0)

    def __repr__(self) -> str:
        return f"<Inputs of {len(self)} runs>"

    def __len__(self) -> int:
        while self._cursors[-1] is not None:
            self._read(len(self._cursors) - 1)
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        number = 0
        while self._cursors[number] is not None:
            yield from map(_value, self._read(number))
            number += 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(place := range(len(self))[index], range):
            return [self[each] for each in place]
        number = bisect_right(self._starts, place) - 1
        return _value(self._read(number)[place - self._starts[number]])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (list, Inputs)) and list(self) == list(other)

    def _read(self, number: int) -> list[dict[str, Any]]:
        if self._page[0] != number:
            page = json.loads(calls.call_patiently("GET", f"{self._url}?cursor={self._cursors[number]}")[0])
            self._page, self.has_sweep = (number, page["items"]), page["hasSweep"]
            if number == len(self._cursors) - 1:
                self._cursors.append(page["nextCursor"])
                self._starts.append(self._starts[-1] + len(page["items"]))
        return self._page[1]


def _value(item: dict[str, Any]) -> Any:
    make = partial(stored_file, query=f"?run={item['id']}")
    if "result" in item:
        return value_of(item["result"].encode(), item.get("contentType", JSON_TYPE), make)
    if item.get("resultStored"):
        return value_of(*calls.call_patiently("GET", item["resultUri"]), make)
    return item.get("resultUri")
