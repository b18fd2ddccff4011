"""Report: finish runs with what their algorithms, or operators, say of them.

A report ends the run but not its attempt, whose process may go on.
"""

from collections.abc import Sequence
from enum import Enum, auto

import sqlalchemy as sa
from msgspec import Struct, structs

from nexus.runs.outcomes import Outcome
from nexus.runs.records import AttemptId, Blob, Usage
from nexus.runs.stages import LIVE, AttemptState
from nexus.store.database import Transaction
from nexus.store.queries import attempts as attempt_queries
from nexus.store.queries import runs
from nexus.store.queries.attempts import IS_ATTEMPT, KNOWN_USAGE, is_in, key_of, usage_values
from nexus.store.schema import attempts, results
from nexus.store.transitions.finish import finish
from nexus.store.writer import Operation

_ADD_RESULT = results.insert()
_NOTE_REPORT = (
    attempts.update()
    .where(IS_ATTEMPT, is_in((*LIVE, AttemptState.ENDED)))
    .values(started_at=sa.func.coalesce(attempts.c.started_at, sa.bindparam("seen_at", type_=sa.Double)))
    .values(KNOWN_USAGE)
)


class Report(Struct, frozen=True):
    run_id: str
    outcome: Outcome
    attempt: AttemptId | None  # It is None if an operator reports.
    result: Blob | None = None
    usage: Usage | None = None


class Receipt(Enum):
    STORED = auto()
    TOO_LATE = auto()  # The run had another outcome already, or is being requeued.
    REFUSED = auto()  # The attempt has ended.


def report(tx: Transaction, reports: Sequence[Report]) -> list[Receipt]:
    recorded = attempt_queries.lock(tx, {each.run_id for each in reports})

    def is_heard(each: Report) -> bool:
        return not each.attempt or (each.attempt in recorded and recorded[each.attempt].may_report)

    def counts(each: Report) -> bool:
        """A partial result or an error may be no more than the answer to a signal."""
        return is_heard(each) and not (each.attempt and recorded[each.attempt].is_being_stopped)

    first = {each.run_id: each for each in reversed(reports) if counts(each)}
    seqs = finish(tx, {run_id: each.outcome for run_id, each in first.items()})
    stored = {run_id: first[run_id] for run_id in seqs}
    if rows := [
        {"run_seq": seqs[run_id], **structs.asdict(each.result)}
        for run_id, each in stored.items()
        if each.result
    ]:
        tx.execute(_ADD_RESULT, rows)
    # Clean-up marks the Jobs of these attempts as finished. An attempt's own report shows that it started.
    latest = {attempt.run_id: attempt for attempt in sorted(recorded) if attempt.run_id in stored}
    if rows := [
        key_of(attempt)
        | {"untold_since": tx.now, "seen_at": stored[run_id].attempt and tx.now}
        | usage_values(stored[run_id].usage)
        for run_id, attempt in latest.items()
    ]:
        tx.execute(_NOTE_REPORT, rows)
    tx.effects.shards_to_clean_up.update(recorded[attempt].shard for attempt in latest.values())
    # If the reply to our commit was lost, this is a repeat, and finds its own result stored.
    late = [each.run_id for each in reports if each.result and stored.get(each.run_id) is not each]
    earlier = runs.results_of(tx, late) if late else {}

    def receipt(each: Report) -> Receipt:
        if stored.get(each.run_id) is each or (each.result and earlier.get(each.run_id) == each.result):
            return Receipt.STORED
        return Receipt.TOO_LATE if is_heard(each) else Receipt.REFUSED

    return list(map(receipt, reports))


REPORT: Operation[Report, Receipt] = Operation(report)
