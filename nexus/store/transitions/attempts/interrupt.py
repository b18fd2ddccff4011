"""Interrupt: ask attempts to stop with their grace, so that their runs can go back to their queues.

An interrupted attempt stays live until its process has ended. So it keeps its capacity, and can still save a
checkpoint. The supervisor then requeues its run. On a runner, the runner gives the run back.
"""

from collections.abc import Collection, Mapping, Sequence

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from nexus.admission.reasons import runs_in_words
from nexus.runs.events import EventKind
from nexus.runs.records import AttemptId
from nexus.runs.stages import WITH_LIVE_JOB, AttemptState
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries import history
from nexus.store.queries.attempts import IS_ATTEMPT, Recorded, key_of, of_runs
from nexus.store.queries.pools import lock_runners
from nexus.store.queries.work import victims
from nexus.store.queries.work.victims import StoredNomination
from nexus.store.schema import attempts, runs
from nexus.store.transitions import telemetry
from nexus.store.transitions.pools import dismiss

_LOCK = sa.select(runs.c.id, runs.c.lane).order_by(runs.c.seq).with_for_update(key_share=True)
_CHANGE = attempts.update().where(IS_ATTEMPT)
_IS_ON_RUNNER = attempts.c.runner_id.is_not(None)
_INTERRUPT = _CHANGE.values(
    due_at=sa.case((_IS_ON_RUNNER, sa.bindparam("grace_ends_at", type_=sa.Double)), else_=attempts.c.due_at),
    untold_since=sa.case((~_IS_ON_RUNNER, sa.bindparam("now", type_=sa.Double))),
)
_COUNT = runs.update().values(preemptions=sa.func.coalesce(runs.c.preemptions, 0) + 1)


class Interruption(Struct, frozen=True):
    attempt: AttemptId
    cause: str  # A clause, such as "it was preempted for run X".
    grace: float
    is_counted: bool = False  # Whether it counts towards the run's protection from further preemptions.


class Eviction(Struct, frozen=True):
    """All that has to leave so that one waiting run can start."""

    run_id: str
    interruptions: Sequence[Interruption]
    runners: Sequence[AttemptId] = ()  # These are dismissed.
    nomination: StoredNomination | None = None  # For a pool's run, its new runner is the one nominated.


def interrupt(tx: Transaction, wanted: Sequence[Interruption]) -> list[Interruption]:
    """Return those that took effect. An attempt is left alone if it has no Job yet, or is ending."""
    _lock(tx, [each.attempt.run_id for each in wanted])
    recorded = of_runs(tx, [each.attempt.run_id for each in wanted])
    done = [each for each in wanted if _goes_on(recorded.get(each.attempt))]
    _interrupt(tx, done, recorded, {})
    return done


def evict(tx: Transaction, evictions: Sequence[Eviction]) -> list[Eviction]:
    """Return those that took effect. Each does so whole, and only if its runs are as they were read."""
    runner_ids = [runner.run_id for each in evictions for runner in each.runners]
    stopped = [one.attempt.run_id for each in evictions for one in each.interruptions]
    lock_runners(tx, runner_ids)
    waiting = _lock(tx, [*runner_ids, *stopped, *(each.run_id for each in evictions)])
    recorded = of_runs(tx, stopped)
    nominees = victims.nominees(tx, [each.nomination.run_seq for each in evictions if each.nomination])
    done = [
        each
        for each in evictions
        if each.run_id in waiting
        and (each.nomination is None or each.nomination.run_seq in nominees)
        and all(_goes_on(recorded.get(one.attempt)) for one in each.interruptions)
    ]
    interruptions = [one for each in done for one in each.interruptions]
    _interrupt(
        tx, interruptions, recorded, {one.attempt: each.run_id for each in done for one in each.interruptions}
    )
    dismiss(tx, {runner.run_id: "another run is owed its room" for each in done for runner in each.runners})
    rows = [
        key_of(attempt) | {"nomination": document, "stop_by": tx.now + grace}
        for each in done
        if each.nomination
        for number in [nominees[each.nomination.run_seq].attempts]
        for document in [
            msgspec.json.encode(msgspec.structs.replace(each.nomination, attempts=number)).decode()
        ]
        for grace in [max((one.grace for one in each.interruptions), default=0)]
        for attempt in (*each.runners, *(one.attempt for one in each.interruptions))
    ]
    if rows:
        tx.execute(_CHANGE, rows)
    for chunk in in_chunks([one.attempt.run_id for one in interruptions if one.is_counted]):
        tx.execute(_COUNT.where(runs.c.id.in_(chunk)))
    messages = {
        each.run_id: f"It preempted {runs_in_words([one.attempt.run_id for one in each.interruptions])}."
        for each in done
        if each.interruptions
    }
    history.append_each(tx, EventKind.PREEMPTING, messages)
    telemetry.preempted(tx, {one.attempt.run_id: each.run_id for each in done for one in each.interruptions})
    return done


def _lock(tx: Transaction, run_ids: Sequence[str]) -> Collection[str]:
    """Return those of the runs that wait in their queue."""
    return {
        row.id
        for chunk in in_chunks(run_ids)
        for row in tx.execute(_LOCK.where(runs.c.id.in_(chunk)))
        if row.lane
    }


def _goes_on(recorded: Recorded | None) -> bool:
    return (
        recorded is not None
        and recorded.state in (*WITH_LIVE_JOB, AttemptState.LEASED)
        and not (recorded.run_is_final or recorded.interruption or recorded.is_runner)
        and recorded.result_due_at is None
    )


def _interrupt(
    tx: Transaction,
    interruptions: Sequence[Interruption],
    recorded: Mapping[AttemptId, Recorded],
    preempted_for: Mapping[AttemptId, str],
) -> None:
    if not interruptions:
        return
    rows = [
        key_of(each.attempt)
        | {"interruption": each.cause, "preempted_for": preempted_for.get(each.attempt), "now": tx.now}
        | dict.fromkeys(("stop_by", "grace_ends_at"), tx.now + each.grace)
        for each in interruptions
    ]
    tx.execute(_INTERRUPT, rows)
    messages = {
        each.attempt.run_id: f"Attempt {each.attempt.number} is being stopped: {each.cause}."
        for each in interruptions
    }
    history.append_each(tx, EventKind.INTERRUPTED, messages)
    for each in interruptions:
        if runner_id := recorded[each.attempt].runner_id:
            tx.effects.to_wake.add(runner_id)
        else:
            tx.effects.shards_to_clean_up.add(recorded[each.attempt].shard)
