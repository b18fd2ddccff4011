"""`/api/v1/results`."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from tempfile import TemporaryFile
from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from nexus.api.filters import Matching
from nexus.api.openapi import PROBLEMS, streamed
from nexus.api.policy import caller_of, reads_runs
from nexus.api.responses import INERT
from nexus.api.services import counted_as, services_of
from nexus.api.slots import LongCall
from nexus.api.sweeps import sweep_to_read
from nexus.errors import InvalidRequest
from nexus.pipeline.export import Record, records
from nexus.runs.tables import as_text, cells_of

router = APIRouter(tags=["sweeps"], responses=PROBLEMS, dependencies=[counted_as(LongCall.EXPORT)])

MEDIA_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv"}
MAX_COLUMNS = 2000
CHUNK_BYTES = 64 << 10

_ORDER = ("row", "id", "stage", "parameters", "payloadUri", "result", "resultUri", "memoOf", "error")


@router.get("/api/v1/results", **streamed(*MEDIA_TYPES.values()))
@reads_runs
def export_results(
    request: Request, matching: Matching, format: Literal["jsonl", "csv"] = "jsonl"
) -> Response:
    """Of a sweep by row, or of a tag or a parent by arrival. A run that has been retried is left out."""
    if matching.sweep_id:
        sweep_to_read(request, matching.sweep_id)
    elif not (matching.tag or matching.parent_id):
        raise InvalidRequest("Give a `sweep`, a `tag` or a `parent` whose results to export.")
    found = records(services_of(request).context, matching, caller_of(request))
    chunks = _in_chunks(
        _as_csv(found) if format == "csv" else (msgspec.json.encode(each) + b"\n" for each in found)
    )
    # The first is made now, while a failure can still become an error status.
    return StreamingResponse(chain([next(chunks)], chunks), media_type=MEDIA_TYPES[format], headers=INERT)


def _as_csv(found: Iterable[Record]) -> Iterator[bytes]:
    """The columns are known only after the last record, so the rows wait on disk."""
    columns = dict.fromkeys(("id", "stage", "error"))
    with TemporaryFile() as rows:
        for record in found:
            cells = _cells(record)
            columns |= dict.fromkeys(cells)
            if len(columns) > MAX_COLUMNS:
                raise InvalidRequest(
                    f"The table would have over {MAX_COLUMNS:,} columns. Export it as JSON Lines."
                )
            rows.write(msgspec.json.encode(cells) + b"\n")
        header = sorted(columns, key=lambda name: _ORDER.index(name.partition(".")[0]))
        rows.seek(0)
        yield _line(header)
        for cells in map(msgspec.json.decode, rows):
            yield _line(cells.get(name, "") for name in header)


def _cells(record: Record) -> dict[str, str]:
    own = {"row": record.row, "id": record.id, "stage": record.stage, "error": record.error}
    links = {"payloadUri": record.payload_uri, "resultUri": record.result_uri, "memoOf": record.memo_of}
    return {
        **{name: as_text(str(value)) for name, value in (own | links).items() if value},
        **dict(cells_of("parameters", bytes(record.parameters))),
        **dict(cells_of("result", bytes(record.result))),
    }


def _line(cells: Iterable[str]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue().encode()


def _in_chunks(lines: Iterable[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for line in lines:
        chunk += line
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
