"""Lease: hand a pool's runs to a runner, and end those attempts when the runner reports or loses them.

The caller has locked the runner, and with `lock_leases` or `lock_candidates` the runs. An attempt on a
runner holds no capacity, since the runner's own attempt does. It lasts until the runner says that it no
longer holds it, or has ended. No lease expires by time, so an outage of the servers executes nothing twice.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from nexus.admission.pools import Pool
from nexus.metrics import Step
from nexus.runs.events import EventKind
from nexus.runs.outcomes import Outcome
from nexus.runs.stages import AttemptState, Stage
from nexus.store.bulk import insert_all, update_each
from nexus.store.database import Transaction
from nexus.store.lists import is_listed
from nexus.store.queries import history
from nexus.store.queries.attempts import IS_ATTEMPT, key_of
from nexus.store.queries.pools import LeasedAttempt
from nexus.store.schema import attempts, results, runs
from nexus.store.transitions import telemetry
from nexus.store.transitions.attempts.requeue import IN_LANE
from nexus.store.transitions.finish import finish

_THESE = runs.update().where(is_listed(runs.c.seq, "seqs"))
_LEAVE_LANE = _THESE.values(lane=None, attempt=sa.func.coalesce(runs.c.attempt, 0) + 1).returning(
    *runs.c["seq", "id", "attempt", "received_at", "payload_body", "seconds_left", "has_dependencies"],
    *runs.c["parent_id", "parent_algorithm", "code", "scheduled_time", "stage"],
)
_GIVE_BACK = _THESE.values(IN_LANE)
_SUSPECT = _GIVE_BACK.values(
    runner_deaths=sa.func.coalesce(runs.c.runner_deaths, 0) + sa.bindparam("deaths", type_=sa.Integer)
)
_START = attempts.update().where(IS_ATTEMPT)
_OPENED = ("run_seq", "number", "shard", "shape", "state", "queue", "runner_id", "assigned_at", "started_at")
_CLOSED = (
    "run_seq",
    "number",
    "state",
    "started_at",
    "ended_at",
    "due_at",
    "cpu_seconds",
    "peak_memory_bytes",
    "code",
)
_RESULT = ("run_seq", "content_type", "size", "body")


class Ended(NamedTuple):
    held: LeasedAttempt
    started_at: float | None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    code: str | None = None


def lease(
    tx: Transaction, seqs: Sequence[int], pool: Pool, runner_id: str, shard: str, *, starts_now: bool
) -> list[sa.Row[*tuple[Any, ...]]]:
    """Open an attempt for each run, and return what the runner needs of them, in the order given."""
    values = {"seqs": seqs, "modified_at": tx.now} | ({"stage": Stage.RUNNING} if starts_now else {})
    by_seq = {row[0]: row for row in tx.execute(_LEAVE_LANE, values).all()}
    rows = [by_seq[seq] for seq in seqs]
    shared = (
        shard,
        "",
        AttemptState.LEASED.value,
        pool.lane.queue,
        runner_id,
        tx.now,
        tx.now if starts_now else None,
    )
    insert_all(tx, attempts, _OPENED, [(row[0], row[2], *shared) for row in rows])
    message = f"Runner {runner_id} on shard {shard} took it."
    for stage in (Stage.BUFFERED, Stage.RUNNING):
        history.append_in_stage(
            tx, EventKind.ASSIGNED, [row[0] for row in rows if row[-1] == stage], stage, message
        )
    telemetry.passed(tx, Step.QUEUE, [row[3] for row in rows if row[2] == 1])
    return rows


def mark_started(tx: Transaction, held: LeasedAttempt) -> None:
    """Most short runs are reported before they are known to have started, and so skip this step."""
    tx.execute(_START, key_of(held.attempt) | {"started_at": tx.now})
    tx.execute(_THESE, {"seqs": [held.run_seq], "stage": Stage.RUNNING, "modified_at": tx.now})
    history.append_in_stage(tx, EventKind.STARTED, [held.run_seq], Stage.RUNNING, "The algorithm started.")


def withdraw_memos(tx: Transaction, seqs: Sequence[int]) -> None:
    tx.execute(_THESE, {"seqs": seqs, "memo_key": None})


def close(tx: Transaction, ended: Sequence[Ended]) -> None:
    removed = AttemptState.REMOVED.value
    rows = [(held.run_seq, held.number, removed, at, tx.now, None, *facts) for held, at, *facts in ended]
    update_each(tx, attempts, _CLOSED, rows)
    telemetry.passed(tx, Step.RUN, [each.started_at for each in ended])


def conclude(
    tx: Transaction, runner_id: str, outcomes: Mapping[str, Outcome], stored: Mapping[str, tuple[str, bytes]]
) -> None:
    """Finish runs whose attempts have been closed. `stored` has the type and the body of their results."""
    seqs = finish(tx, outcomes, runner_id=runner_id)
    rows = [
        (seqs[run_id], kind, len(body), body) for run_id, (kind, body) in stored.items() if run_id in seqs
    ]
    insert_all(tx, results, _RESULT, rows)


def give_back(
    tx: Transaction, leases: Sequence[LeasedAttempt], pool: Pool, message: str, *, deaths: int | None = None
) -> None:
    """End attempts that have no report, and return the unfinished runs to their places in the lane.

    With `deaths`, the runner has died. The runs are from then on leased alone, to find the one at fault.
    """
    close(tx, [Ended(held, held.started_at) for held in leases])
    if unfinished := [held for held in leases if held.finished_at is None]:
        values = {
            "seqs": [held.run_seq for held in unfinished],
            "to_lane": pool.lane.key,
            "modified_at": tx.now,
        }
        tx.execute(*((_GIVE_BACK, values) if deaths is None else (_SUSPECT, values | {"deaths": deaths})))
        history.append(tx, EventKind.REQUEUED, [held.run_id for held in unfinished], message)
        tx.effects.to_wake.add(pool.id)
        tx.effects.may_admit_more = True
