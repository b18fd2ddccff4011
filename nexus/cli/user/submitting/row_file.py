"""The rows of a sweep's file. They are read once and kept on disk, so a file may have any length."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TextIO

import msgspec
from msgspec import Raw

from nexus.cli.output import note
from nexus.errors import InvalidRequest
from nexus.tables.columns import Columns
from nexus.tables.lines import BadLine, Hints, Sheet
from nexus.tables.opening import copy_of, name_of, opened_rows
from nexus.tables.table import Table

_FORMS = {
    # Digits after a leading zero are a code, such as a postcode.
    "number": re.compile(rb'"? *[-+]?(0|[1-9]\d*)([.,]\d+)*([eE][-+]?\d+)? *"?'),
    "boolean": re.compile(rb'"? *(true|false) *"?', re.IGNORECASE),
    "missing": re.compile(rb'"? *(|-|na|#?n/a|nan|null|none|<na>) *"?', re.IGNORECASE),
}
_OBJECT = msgspec.json.Decoder(dict[str, Raw])


class RowFile(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.name = name_of(path)
        self.count = 0
        # This is a digest of the parameters, however they were written.
        self.digest = hashlib.blake2b(digest_size=16)
        self._path = path
        self._piped: IO[bytes] | None = None  # A pipe cannot be read twice, so this keeps what it gave.
        self._spool = self.enter_context(TemporaryFile())  # noqa: SIM115

    def guess_types(self, columns: Columns, hints: Hints) -> list[str]:
        """Type each untyped column that holds only numbers, or only booleans. Return all columns' names.

        A missing value does not make its column text, or `"5" * 3` would silently give `"555"`.
        """
        if not self._path.is_file():
            self._piped = self.enter_context(copy_of(self._path))
        kinds: dict[str, set[str]] = defaultdict(set)
        for _, values in self._read(columns, hints, lambda _: None):
            for name, value in values.items():
                kinds[name].add(
                    next((kind for kind, form in _FORMS.items() if form.fullmatch(value)), "string")
                )
        for name, found in kinds.items():
            if (types := found - {"missing"}) in ({"number"}, {"boolean"}) and not columns.types_of(name):
                columns.types[name] = types
        return list(kinds)

    def load(self, columns: Columns, shared: Mapping[str, Raw], hints: Hints) -> None:
        for line, values in self._read(columns, hints, note):
            parameters = {**shared, **values}
            self._spool.write(
                b"%d %s\n" % (line, msgspec.json.format(msgspec.json.encode(parameters), indent=-1))
            )
            self.digest.update(
                msgspec.json.format(msgspec.json.encode(parameters, order="sorted"), indent=-1)
            )
            self.count += 1
        if not self.count:
            raise InvalidRequest(f"{self.name} has no rows.")

    def numbered(self) -> Iterator[tuple[int, bytes]]:
        """Yield each row's line number in the file, and its parameters."""
        self._spool.seek(0)
        for entry in self._spool:
            line, _, parameters = entry.rstrip().partition(b" ")
            yield int(line), parameters

    def __iter__(self) -> Iterator[bytes]:
        return (parameters for _, parameters in self.numbered())

    def _read(
        self, columns: Columns, hints: Hints, note: Callable[[str], None]
    ) -> Iterator[tuple[int, dict[str, Raw]]]:
        with opened_rows(self._path, columns, hints, note, self._piped) as file:
            if isinstance(file, Sheet):
                yield from Table(file, columns, hints, note).rows()
                return
            opening = "" if self._path.suffix.lower() in (".csv", ".tsv") else file.read(4096).lstrip()[:1]
            file.seek(0)
            if opening == "[":
                yield from _json_list(file)
            elif opening == "{" or self._path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
                yield from _json_lines(file)
            else:
                yield from Table(file, columns, hints, note).rows()


def _json_lines(file: TextIO) -> Iterator[tuple[int, dict[str, Raw]]]:
    for number, line in enumerate(file, start=1):
        if line.strip():
            try:
                yield number, _OBJECT.decode(line)
            except (msgspec.DecodeError, RecursionError) as error:
                raise BadLine(number, f"each line must be one JSON object ({error})") from None


def _json_list(file: TextIO) -> Iterator[tuple[int, dict[str, Raw]]]:
    """Read a JSON list of rows. An entry's number stands in for its line number."""
    try:
        return enumerate(msgspec.json.decode(file.read(), type=list[dict[str, Raw]]), start=1)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadLine(1, f"the list must be of JSON objects ({error})") from None
