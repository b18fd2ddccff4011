"""Give up on runs that have waited too long: by their template's limit, or for what exists nowhere."""

from collections.abc import Sequence
from functools import partial

from nexus.access.rights import Caller
from nexus.admission.capacity import ShardLoad, missing_everywhere
from nexus.admission.lanes import Lane
from nexus.runs import job_results, outcomes
from nexus.runs.jobs import Reason
from nexus.runs.records import Run
from nexus.runs.stages import AttemptState
from nexus.runtime.context import Context
from nexus.service.reading.explain import Explainer
from nexus.store.queries import runs, waiting
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.transitions.finish import finish, finish_overdue
from nexus.sync.rules.statuses import State
from nexus.templates.jobs.reserved import why_refused
from nexus.templates.needs import SECRET, kind_and_name

BATCH = 500
RECHECK_SECONDS = 5

# A reason that is stored can be read by callers who may not know about other runs.
_ANY_READER = Caller(None, ())


def end_overdue(context: Context, explainer: Explainer) -> bool:
    """Fail runs that have not started within their template's limit. Return whether there may be more."""
    quarantine = context.quarantine
    due = context.database.read(waiting.overdue, BATCH + quarantine.size("max-wait"))
    return len(quarantine.handle("max-wait", due, str, partial(_end_overdue, context, explainer))) >= BATCH


def _end_overdue(context: Context, explainer: Explainer, run_ids: Sequence[str]) -> None:
    unstarted = [run for run in context.database.read(runs.get_many, run_ids).values() if _is_unstarted(run)]
    lost = {load.terms.name for load in context.database.read(shard_queries.idle_loads) if load.problem}
    later = context.database.clock() + RECHECK_SECONDS
    # On a shard that does not answer, it may well have started.
    postponed = {
        run.id: later
        for run in unstarted
        if run.attempt and run.attempt.state is AttemptState.PENDING and run.attempt.shard in lost
    }
    late = [run for run in unstarted if run.id not in postponed]
    outcome_by_run = {
        run.id: outcomes.waited_too_long(
            context.configuration(run.configuration_id).spec.dispatch.max_wait_seconds, reason
        )
        for run, reason in zip(late, explainer.reasons(late, _ANY_READER), strict=True)
    }
    context.write(finish_overdue, run_ids, outcome_by_run, postponed)


def end_missing_dependencies(context: Context, lane: Lane, loads: Sequence[ShardLoad]) -> bool:
    """Fail runs that have waited too long for a Secret or a ConfigMap. Return whether there may be more."""
    missing = missing_everywhere(lane, loads)
    is_reserved = all(each.sync_status.state is State.RESERVED for each in missing.values())
    cutoff = context.database.clock() - (0 if is_reserved else context.periods.start_grace)
    if not missing or any(each.sync_status.since > cutoff for each in missing.values()):
        return False
    first_shard, first_missing = next(iter(missing.items()))
    if is_reserved:
        outcome = outcomes.refused(first_shard, why_refused(first_missing.item))
    else:
        kind, _ = kind_and_name(first_missing.item)
        outcome = job_results.dependency_missing(
            Reason.MISSING_SECRET if kind == SECRET else Reason.MISSING_CONFIG_MAP,
            "\n".join(f"Shard {shard} lacks {each}." for shard, each in missing.items()),
        )
    run_ids = context.database.read(waiting.arrived_before, lane, cutoff, BATCH)
    if run_ids:
        context.write(finish, dict.fromkeys(run_ids, outcome))
    return len(run_ids) == BATCH


def _is_unstarted(run: Run) -> bool:
    attempt = run.attempt
    has_news = attempt is not None and (attempt.started_at or attempt.result_due_at)
    return not (run.stage.is_final or run.retry_budget or has_news)
