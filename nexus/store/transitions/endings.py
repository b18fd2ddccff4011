"""Giving runs their final stage. The first one wins, and a bad end cascades down the tree."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct, field, structs

from nexus.runs import outcomes
from nexus.runs.outcomes import Outcome
from nexus.runs.records import Blob
from nexus.runs.stages import LIVE, AttemptState, Propagation, Stage
from nexus.store.database import Transaction, in_chunks, unindexed
from nexus.store.queries import deliveries, dependencies, history, recommendations
from nexus.store.schema import attempts, results, runs
from nexus.store.transitions import telemetry

_FINISH = (
    runs.update()
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)), runs.c.finished_at.is_(None))
    .returning(*runs.c["id", "has_dependents", "has_slot_of", "webhook", "memory_recommendation"])
)
_SET_TEXTS = runs.update().where(runs.c.id == sa.bindparam("of_run"))
_MARK_RESULT = (
    runs.update()
    .where(runs.c.id == sa.bindparam("of_run"))
    .values(has_stored_result=True)
    .returning(runs.c.seq)
)
_ADD_RESULT = results.insert()


class Endings(Struct):
    """What a transaction ended, to be announced once it has committed."""

    run_ids: list[str] = field(default_factory=list)
    shards_to_clean_up: set[str] = field(default_factory=set)
    concerns_waiting_runs: bool = False
    owes_webhooks: bool = False


def finish(
    tx: Transaction, outcome_by_run: Mapping[str, Outcome], propagation: Propagation = Propagation.BACKGROUND
) -> Endings:
    endings = Endings()
    groups: dict[tuple[Stage, str | None], dict[str, Outcome]] = defaultdict(dict)
    for run_id, outcome in outcome_by_run.items():
        groups[outcome.stage, outcome.kind][run_id] = outcome
    # All get their own outcome before any cascade, which may reach another run of this batch.
    moved = [(stage, _move(tx, alike, propagation, endings)) for (stage, _), alike in groups.items()]
    for stage, run_ids in moved:
        if stage is not Stage.COMPLETED and propagation is not Propagation.ORPHAN:
            for run_id in _close_to_children(tx, run_ids):
                _cancel_descendants(tx, run_id, stage, propagation, endings)
    return endings


def finish_with_result(tx: Transaction, run_id: str, result: Blob) -> Endings:
    endings = finish(tx, {run_id: outcomes.RESULT_STORED})
    if endings.run_ids:
        seq = tx.execute(_MARK_RESULT, {"of_run": run_id}).scalar_one()
        tx.execute(_ADD_RESULT, {"run_seq": seq, **structs.asdict(result)})
    return endings


def _move(
    tx: Transaction, outcome_by_run: Mapping[str, Outcome], propagation: Propagation, endings: Endings
) -> list[str]:
    """The outcomes have one stage and one kind. Their texts may differ."""
    if not (run_ids := list(outcome_by_run)):
        return []
    outcome = outcome_by_run[run_ids[0]]
    values = {
        "stage": outcome.stage,
        **dict.fromkeys(("lane", "start_by", "gated_lane", "review_at", "awaits_slot_of", "restored_at")),
        "finished_at": tx.now,
        "modified_at": tx.now,
        "failure_kind": outcome.kind,
        **_texts_of(outcome),
    }
    rows = [row for chunk in in_chunks(run_ids) for row in tx.execute(_FINISH, {"ids": chunk, **values})]
    moved = [row.id for row in rows]
    _follow_up(tx, rows, outcome.stage, endings)
    if others := {run_id: each for run_id in moved if (each := outcome_by_run[run_id]) != outcome}:
        tx.execute(_SET_TEXTS, [{"of_run": run_id, **_texts_of(each)} for run_id, each in others.items()])
    history.append(tx, [run_id for run_id in moved if run_id not in others], outcome.summary)
    history.append_each(tx, {run_id: each.summary for run_id, each in others.items()})
    telemetry.finished(tx, moved, outcome)
    endings.run_ids += moved
    # Only a cancel stops the Job: after a report it may still be finishing up.
    # It does so for a run that had finished too, whose process may be hanging.
    if outcome.stage is Stage.CANCELLED:
        for chunk in in_chunks(run_ids):
            stop = (
                attempts.update()
                .where(attempts.c.run_seq.in_(sa.select(runs.c.seq).where(runs.c.id.in_(chunk))))
                .where(unindexed(attempts.c.state).in_(LIVE))
                .values(state=AttemptState.STOPPING, propagation=propagation, claimed_by=None)
                .values(due_at=tx.now, kept_until=tx.now)
            )
            endings.shards_to_clean_up.update(tx.execute(stop.returning(attempts.c.shard)).scalars())
    return moved


def _texts_of(outcome: Outcome) -> dict[str, str | None]:
    return {
        "result_uri": outcome.result_uri,
        "failure_cause": outcome.cause,
        "failure_details": outcome.details,
        "v1_cause": outcome.v1_cause,
    }


def _follow_up(
    tx: Transaction, ended: Sequence[sa.Row[*tuple[Any, ...]]], stage: Stage, endings: Endings
) -> None:
    """A run's own row says whether anything hangs on its end, so an ordinary one costs no statement here."""
    dependencies.note_end(tx, [row.id for row in ended if row.has_dependents], stage)
    for chunk in in_chunks([row.id for row in ended if row.has_slot_of]):
        tx.execute(runs.update().where(runs.c.id.in_(chunk)).values(has_slot_of=None))
    deliveries.add(tx, {row.id: row.webhook for row in ended if row.webhook})
    if stage is Stage.COMPLETED:
        recommendations.recommend(
            tx, [row.memory_recommendation for row in ended if row.memory_recommendation]
        )
    endings.concerns_waiting_runs |= any(
        row.has_dependents or row.has_slot_of or row.memory_recommendation for row in ended
    )
    endings.owes_webhooks |= any(row.webhook for row in ended)


def _close_to_children(tx: Transaction, run_ids: Sequence[str]) -> list[str]:
    """Return those that have some."""
    parents: list[str] = []
    for chunk in in_chunks(run_ids):
        tx.execute(runs.update().where(runs.c.id.in_(chunk)).values(refuses_children=True))
        parents += tx.execute(
            sa.select(runs.c.parent_id).where(runs.c.parent_id.in_(chunk)).distinct()
        ).scalars()
    return parents


def _cancel_descendants(
    tx: Transaction, ancestor_id: str, ancestor_stage: Stage, propagation: Propagation, endings: Endings
) -> None:
    """A generation is closed before its children are read, so a new child is either seen or refused."""
    outcome = outcomes.cancelled_with(ancestor_id, ancestor_stage)
    parents = [ancestor_id]
    while parents:
        children: list[str] = []
        for chunk in in_chunks(parents):
            children += tx.execute(sa.select(runs.c.id).where(runs.c.parent_id.in_(chunk))).scalars()
        _move(tx, dict.fromkeys(children, outcome), propagation, endings)
        parents = _close_to_children(tx, children)
