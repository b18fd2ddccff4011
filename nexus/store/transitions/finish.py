"""Finish: give runs their final stage. The first final stage wins, and a failure cancels a run's children."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from nexus.runs import outcomes
from nexus.runs.events import EventKind
from nexus.runs.outcomes import Outcome
from nexus.runs.stages import Propagation, Stage
from nexus.store.database import Transaction, in_chunks
from nexus.store.lists import is_listed
from nexus.store.queries import attempts, deliveries, history, notifications, recommendations
from nexus.store.queries.work import job_results
from nexus.store.schema import runs
from nexus.store.transitions import dependencies, telemetry
from nexus.store.transitions.attempts import observe
from nexus.store.transitions.attempts.stop import stop

# A run's row says whether anything waits for its end, so that most cost no further statement.
_FOLLOW_UPS = runs.c[
    "has_dependents", "has_slot_of", "webhook", "notify", "memory_recommendation", "runner_of"
]
_FINISH = (
    runs.update()
    .where(is_listed(runs.c.id, "ids"), runs.c.finished_at.is_(None))
    .returning(runs.c.id, runs.c.seq, *_FOLLOW_UPS)
)
_NO_FOLLOW_UP = (None,) * len(_FOLLOW_UPS)
_CHANGE = runs.update().where(runs.c.id == sa.bindparam("of_run"))
_LOCK = (
    sa.select(runs.c.seq)
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
    .order_by(runs.c.seq)
    .with_for_update(key_share=True)
)


def finish(
    tx: Transaction,
    outcome_by_run: Mapping[str, Outcome],
    propagation: Propagation = Propagation.BACKGROUND,
    *,
    runner_id: str | None = None,
) -> dict[str, int]:
    """Return the `seq` of each of these runs that had not finished before.

    `runner_id` names the runner whose report this is.
    """
    groups: dict[tuple[Stage, str | None], dict[str, Outcome]] = defaultdict(dict)
    for run_id, outcome in outcome_by_run.items():
        groups[outcome.stage, outcome.kind][run_id] = outcome
    # All get their own outcome before any cascade, which may reach another run of this batch.
    finished = [
        (stage, _finish_alike(tx, alike, propagation, runner_id)) for (stage, _), alike in groups.items()
    ]
    for stage, seqs in finished:
        if stage is not Stage.COMPLETED and propagation is not Propagation.ORPHAN:
            for run_id in _close_to_children(tx, list(seqs)):
                _cancel_descendants(tx, run_id, stage, propagation)
    return {run_id: seq for _, seqs in finished for run_id, seq in seqs.items()}


def apply_job_results(tx: Transaction, run_ids: Sequence[str]) -> None:
    """Make the stored results that are due their runs' outcomes. A run that has reported keeps its own."""
    attempts.lock(tx, run_ids)
    due = job_results.due(tx, run_ids)
    observe.forget_job_results(tx, due)
    # A Job that has not ended by now never will: its pod cannot start, hangs, or has a sidecar.
    stop(tx, [attempt.run_id for attempt in due])
    finish(tx, {attempt.run_id: outcome for attempt, outcome in due.items()})


def finish_overdue(
    tx: Transaction,
    run_ids: Sequence[str],
    outcome_by_run: Mapping[str, Outcome],
    postponed: Mapping[str, float],
) -> None:
    """Settle runs whose limit on waiting has come. Those with an outcome end, unless they have started."""
    tx.execute(_LOCK, {"ids": run_ids})
    started = {
        attempt.run_id for attempt, record in attempts.lock(tx, outcome_by_run).items() if record.started_at
    }
    late = {run_id: outcome for run_id, outcome in outcome_by_run.items() if run_id not in started}
    stop(tx, list(late))
    finish(tx, late)
    tx.execute(_CHANGE, [{"of_run": run_id, "start_by": postponed.get(run_id)} for run_id in run_ids])


def _finish_alike(
    tx: Transaction,
    outcome_by_run: Mapping[str, Outcome],
    propagation: Propagation,
    runner_id: str | None = None,
) -> dict[str, int]:
    """Finish runs whose outcomes have the same stage and kind. Their texts may differ."""
    if not (run_ids := list(outcome_by_run)):
        return {}
    outcome = outcome_by_run[run_ids[0]]
    values = {
        "stage": outcome.stage,
        **dict.fromkeys(
            ("lane", "start_by", "gated_lane", "review_at", "awaits_slot_of", "restored_at", "late_at")
        ),
        "finished_at": tx.now,
        "modified_at": tx.now,
        "failure_kind": outcome.kind,
        **_columns_of(outcome),
    }
    rows = tx.execute(_FINISH, {"ids": run_ids, **values}).all()
    finished: dict[str, int] = {row[0]: row[1] for row in rows}
    awaited = [row for row in rows if row[2:] != _NO_FOLLOW_UP]
    if others := {run_id: each for run_id in finished if (each := outcome_by_run[run_id]) != outcome}:
        tx.execute(_CHANGE, [{"of_run": run_id, **_columns_of(each)} for run_id, each in others.items()])
    _follow_up(tx, awaited, outcome.stage)
    own_lines = {run_id: each.summary for run_id, each in others.items() if each.summary != outcome.summary}
    alike = [seq for run_id, seq in finished.items() if run_id not in own_lines]
    history.append_in_stage(tx, EventKind.FINISHED, alike, outcome.stage, outcome.summary)
    history.append_each(tx, EventKind.FINISHED, own_lines)
    runners = {row.id for row in awaited if row.runner_of}
    telemetry.finished(tx, [run_id for run_id in finished if run_id not in runners], outcome, runner_id)
    tx.effects.finished_runs += finished
    # Only a cancel stops the Job, because after a report the algorithm may still be cleaning up.
    # A cancel also stops the Job of a run that had finished before, whose process may be hanging.
    if outcome.stage is Stage.CANCELLED:
        stop(tx, run_ids, propagation)
    return finished


def _columns_of(outcome: Outcome) -> dict[str, object]:
    return {
        "has_stored_result": outcome == outcomes.RESULT_STORED,
        "result_uri": outcome.result_uri,
        "failure_cause": outcome.cause,
        "failure_details": outcome.details,
        "v1_cause": outcome.v1_cause,
    }


def _follow_up(tx: Transaction, ended: Sequence[sa.Row[*tuple[Any, ...]]], stage: Stage) -> None:
    """Tell whatever waits for these runs."""
    dependencies.note_end(tx, [row.id for row in ended if row.has_dependents], stage)
    for chunk in in_chunks([row.id for row in ended if row.has_slot_of]):
        tx.execute(runs.update().where(runs.c.id.in_(chunk)).values(has_slot_of=None))
    deliveries.add(tx, {row.id: row.webhook for row in ended if row.webhook})
    notifications.note_ended_runs(tx, [row.id for row in ended if row.notify])
    if stage is Stage.COMPLETED:
        recommendations.recommend(
            tx, [row.memory_recommendation for row in ended if row.memory_recommendation]
        )
    tx.effects.may_open_gates |= any(
        row.has_dependents or row.has_slot_of or row.memory_recommendation for row in ended
    )


def _close_to_children(tx: Transaction, run_ids: Sequence[str]) -> list[str]:
    """Have these runs refuse new children, and return those of them that have children."""
    parents: list[str] = []
    for chunk in in_chunks(run_ids):
        tx.execute(runs.update().where(runs.c.id.in_(chunk)).values(refuses_children=True))
        parents += tx.execute(
            sa.select(runs.c.parent_id).where(runs.c.parent_id.in_(chunk)).distinct()
        ).scalars()
    return parents


def _cancel_descendants(
    tx: Transaction, ancestor_id: str, ancestor_stage: Stage, propagation: Propagation
) -> None:
    """A generation is closed before its children are read, so a new child is either seen or refused."""
    outcome = outcomes.cancelled_with(ancestor_id, ancestor_stage)
    parents = [ancestor_id]
    while parents:
        children: list[str] = []
        for chunk in in_chunks(parents):
            children += tx.execute(sa.select(runs.c.id).where(runs.c.parent_id.in_(chunk))).scalars()
        _finish_alike(tx, dict.fromkeys(children, outcome), propagation)
        parents = _close_to_children(tx, children)
