"""Reads how many runs have ended, with their results, at a few microseconds for each."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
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
    finished = [each for each in found if each.stage not in _UNFINISHED]
    bodies = _bodies_of(context, list({each.result_seq: None for each in finished if each.has_stored_result}))
    outcomes, size = [], 0
    for each in finished:
        outcome = RunOutcome(each.id, each.stage, each.has_stored_result, result_uri=each.result_uri)
        if each.has_stored_result:
            if each.result_seq not in bodies:
                continue
            _, content_type, body = bodies[each.result_seq]
            try:
                if body is not None:
                    outcome.result, outcome.content_type = body.decode(), content_type
            except UnicodeDecodeError:  # The caller fetches it by itself.
                pass
        outcomes.append(outcome)
        if (size := size + len(outcome.result or each.result_uri or "")) > MAX_PAGE_BYTES:
            break
    return outcomes


def _bodies_of(context: Context, seqs: list[int]) -> dict[int, tuple[int, str, bytes | None]]:
    """Read as many results as a page has room for. A first query takes all that are sure to fit."""
    if not seqs:
        return {}
    bodies = context.database.read(runs.small_results, seqs, MAX_PAGE_BYTES // len(seqs))
    larger = [seq for seq, (size, _, body) in bodies.items() if body is None and size <= MAX_INLINE_BYTES]
    fitting = bisect_right(list(accumulate(bodies[seq][0] for seq in larger)), MAX_PAGE_BYTES)
    if fitting:
        bodies |= context.database.read(runs.small_results, larger[:fitting], MAX_INLINE_BYTES)
    left_out = set(larger[fitting:])
    return {seq: bodies.get(seq, (0, "", None)) for seq in seqs if seq not in left_out}
