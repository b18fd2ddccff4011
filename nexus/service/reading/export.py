"""Exports one record for each run, with its parameters and its result."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Raw, structs

from nexus.access.rights import Caller
from nexus.errors import NotFound
from nexus.runner.data.results import json_of, text_of
from nexus.runs.code import WhatRan
from nexus.runs.filters import RunFilter
from nexus.runs.records import Blob, Run
from nexus.runs.text.causes import gist_of
from nexus.runs.text.results import with_constants_quoted
from nexus.runtime.context import Context
from nexus.service.reading.links import payload_link, result_link
from nexus.service.reading.provenance import what_ran
from nexus.store.objects import read_whole
from nexus.store.queries import runs

PAGE = 250
MAX_VALUE_BYTES = 8 << 20

_NULL = Raw(b"null")


class Record(msgspec.Struct, rename="camel", omit_defaults=True):
    row: int | None
    id: str
    stage: str
    parameters: Raw
    result: Raw
    error: str | None = None
    # These links replace a value that is too large, is not text, or is kept elsewhere.
    payload_uri: str | None = None
    result_uri: str | None = None
    memo_of: str | None = None  # This is the run whose result this run reuses.
    code: WhatRan | None = None
    scheduled_time: str | None = None


def records(context: Context, matching: RunFilter, reader: Caller) -> Iterator[Record]:
    for page in _pages(context, structs.replace(matching, only_latest=True), reader):
        ids = [run.id for run in page]
        payloads, results = (
            context.database.read(runs.payloads_of, ids),
            context.database.read(runs.results_of, ids),
        )
        for run, code in zip(page, what_ran(context, page), strict=True):
            if run.id not in payloads:  # The run has expired meanwhile.
                continue
            parameters = result = None
            error = gist_of(run.failure_cause, run.failure_details, run.failure_kind)
            try:
                parameters = _as_json(context, payloads[run.id])
                # A run that has finished since the page was read has a result, but the page does not show its
                # stage yet.
                result = _as_json(context, results.get(run.id)) if run.has_stored_result else None
            except NotFound as loss:
                error = f"{error} {loss}".strip()
            yield Record(
                run.sweep_row,
                run.id,
                run.stage,
                parameters or _NULL,
                result or _NULL,
                error or None,
                None if parameters else payload_link(context, run),
                None if result else result_link(context, run),
                run.memo_of,
                None if code == WhatRan() else code,
                run.scheduled_time,
            )


def _pages(context: Context, matching: RunFilter, reader: Caller) -> Iterator[list[Run]]:
    """Yield a sweep's runs in row order, and any other runs in the order of their arrival."""
    database, position = context.database, 0
    end = database.read(runs.next_seq)
    while page := (
        database.read(runs.by_row, matching, PAGE, position, reader)
        if matching.sweep_id
        else database.read(runs.oldest, matching, PAGE, range(position + 1, end), reader)
    ):
        yield page
        position = (matching.sweep_id and page[-1].sweep_row) or page[-1].seq


def _as_json(context: Context, blob: Blob | None) -> Raw | None:
    """Return the blob as JSON on one line.

    Text that is not JSON, or that is declared as plain text, becomes a string.
    """
    if blob is None or blob.size > MAX_VALUE_BYTES:
        return None
    if (text := text_of(read_whole(context.objects, blob), blob.content_type)) is None:
        return None
    if document := json_of(text, blob.content_type):
        with suppress(msgspec.DecodeError, RecursionError):
            return Raw(msgspec.json.format(with_constants_quoted(document).encode(), indent=-1))
    return Raw(msgspec.json.encode(text))
