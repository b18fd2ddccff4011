"""Assign: take runs out of their queue, and store an attempt on a shard for each."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from nexus.admission.assigner import Assignment
from nexus.admission.preemption import IDLE_PRIORITY
from nexus.metrics import Step
from nexus.runs.events import EventKind
from nexus.runs.stages import AttemptState
from nexus.store.database import Transaction
from nexus.store.queries import history
from nexus.store.schema import attempts, runs
from nexus.store.transitions import telemetry

_locked = runs.alias("locked")
_LOCKED_IN_ORDER = (
    sa.select(_locked.c.seq)
    .where(_locked.c.seq.in_(sa.bindparam("seqs", expanding=True)))
    .order_by(_locked.c.seq)
    .with_for_update(key_share=True)
)
_AS_READ = sa.cast(runs.c.seq, sa.Text) + " " + runs.c.configuration_id
_LEAVE_LANE = (
    runs.update()
    .where(runs.c.seq.in_(_LOCKED_IN_ORDER), runs.c.lane.is_not(None))
    .where(_AS_READ.in_(sa.bindparam("as_read", expanding=True)))
    .values(lane=None, attempt=sa.func.coalesce(runs.c.attempt, 0) + 1, modified_at=sa.bindparam("now"))
    .returning(runs.c.seq, runs.c.id, runs.c.attempt, runs.c.received_at, runs.c.rank, runs.c.runner_of)
)
_OPEN = attempts.insert().values(state=AttemptState.ASSIGNED)


def assign(tx: Transaction, assignments: Sequence[Assignment]) -> None:
    """A run is skipped if it no longer waits, or has been given another size since it was read."""
    by_seq = {assignment.run_seq: assignment for assignment in assignments}
    rows, ids_by_note = [], defaultdict(list)
    as_read = [f"{each.run_seq} {each.configuration_id}" for each in assignments]
    leaving = tx.execute(_LEAVE_LANE, {"seqs": list(by_seq), "as_read": as_read, "now": tx.now}).all()
    tx.effects.shards_to_launch_on.update(by_seq[row.seq].shard for row in leaving)
    telemetry.passed(tx, Step.QUEUE, [row.received_at for row in leaving if row.attempt == 1])
    for seq, run_id, number, _, rank, runner_of in leaving:
        # A runner has the priority of whichever run it executes.
        priority = IDLE_PRIORITY if runner_of else -rank
        rows.append(_attempt_row(by_seq[seq], number, priority) | {"due_at": tx.now, "assigned_at": tx.now})
        how = ", on ordinary resources since its tier has no room" * by_seq[seq].constraints.has_fallen_back
        ids_by_note[f"Assigned to shard {by_seq[seq].shard}{how}."].append(run_id)
    if rows:
        tx.execute(_OPEN, rows)
    for note, run_ids in ids_by_note.items():
        history.append(tx, EventKind.ASSIGNED, run_ids, note)


def _attempt_row(assignment: Assignment, number: int, priority: int) -> dict[str, object]:
    return {
        "run_seq": assignment.run_seq,
        "number": number,
        "shard": assignment.shard,
        "shape": assignment.shape,
        "queue": assignment.queue,
        "requests": msgspec.json.encode(assignment.demand.total, order="sorted").decode(),
        "replicas": assignment.demand.replicas,
        "victim_priority": priority if assignment.demand.is_preemptible else None,
        "node": assignment.node,
        "namespace": assignment.namespace,
        "constraints": assignment.constraints,
        "placement": msgspec.json.encode(assignment.explanation).decode(),
    }
