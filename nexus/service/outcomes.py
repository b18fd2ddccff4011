"""Reads how many runs have ended, with their results, at a few microseconds for each."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from msgspec import Meta, Struct

from nexus.access.rights import Caller
from nexus.errors import NotFound
from nexus.runs.stages import UNFINISHED
from nexus.runtime.context import Context
from nexus.service.runs import run_to_read
from nexus.store.objects import MAX_INLINE_BYTES
from nexus.store.queries import runs

MAX_PAGE_BYTES = 4 << 20

_UNFINISHED = frozenset(map(str, UNFINISHED))


class RunOutcome(Struct, rename="camel", omit_defaults=True, gc=False):
    id: str
    stage: str
    result_stored: bool = False
    result: Annotated[
        str | None, Meta(description="The stored result, if it is small and is UTF-8 text.")
    ] = None
    content_type: str = "application/json"
    result_uri: Annotated[str | None, Meta(description="The address that the algorithm reported.")] = None


def outcomes_among(context: Context, reader: Caller, run_ids: Sequence[str]) -> list[RunOutcome]:
    """Return those of the runs that have finished, up to a page's worth of results."""
    found = context.database.read(runs.outcomes_of, run_ids, reader)
    if len(found) < len(run_ids):
        for run_id in set(run_ids).difference(each.id for each in found):
            run_to_read(context, reader, run_id)  # This says whether it is unknown or forbidden.
            raise NotFound(f"There is no run {run_id} that you may read.")
    page, seqs, size = [], [], 0
    for each in found:
        if each.stage not in _UNFINISHED and size < MAX_PAGE_BYTES:
            page.append(each)
            size += len(each.result_uri or "")
            if each.result_seq and (each.result_size or 0) <= MAX_INLINE_BYTES:
                seqs.append(each.result_seq)
                size += each.result_size or 0
    bodies = context.database.read(runs.result_bodies, seqs) if seqs else {}
    outcomes = []
    for each in page:
        outcomes.append(
            outcome := RunOutcome(each.id, each.stage, bool(each.result_seq), result_uri=each.result_uri)
        )
        content_type, body = bodies.get(each.result_seq or 0, ("", None))
        if body is not None:
            with suppress(UnicodeDecodeError):
                outcome.result, outcome.content_type = body.decode(), content_type
    return outcomes
