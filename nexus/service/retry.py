"""Retry: a new run with an earlier one's request, under its template as that is now.

Code that the caller shipped is part of the request.
"""

from collections.abc import Collection, Sequence
from functools import cache
from graphlib import TopologicalSorter
from typing import Any

import msgspec
from msgspec import structs

from nexus.access.rights import Caller, inherited
from nexus.errors import Conflict, Forbidden, InvalidRequest, NexusError, NotFound, Unavailable
from nexus.runs.code import Code
from nexus.runs.ids import run_ids
from nexus.runs.notifications import Notify
from nexus.runs.records import Blob, Run
from nexus.runtime.context import Context
from nexus.service.fleet.changes import changes_to_runs, of_others
from nexus.service.permissions import require_managing
from nexus.service.submit.intake import Intake
from nexus.service.submit.preparation import Preparer, Submission, require_right
from nexus.store.database import Transaction
from nexus.store.objects import read_whole
from nexus.store.queries import runs
from nexus.store.queries.fleet import changes
from nexus.store.queries.relations import dependencies
from nexus.store.transitions.accept import NewRun, store_retries


def retry(
    context: Context, intake: Intake, caller: Caller, earlier: Sequence[Run]
) -> dict[str, str | NexusError]:
    """Return each run's retry's id, or why it has none. A run has one retry, so asking again gives that."""

    @cache
    def preparer_for(submitter: str | None, delegated_grants: str | None) -> Preparer:
        """Someone else's run stays theirs, and gains none of the rights of the operator who retries it."""
        owner = caller if submitter == caller.name else Caller(submitter, inherited(delegated_grants))
        return intake.preparer(owner, caller.attempt)

    database, prepared = context.database, list[NewRun]()
    payloads = database.read(runs.payloads_of, [run.id for run in earlier])
    by_id = {run.id: run for run in sorted(earlier, key=lambda run: run.seq)}
    upstreams = database.read(
        dependencies.latest_upstreams, [run.id for run in earlier if run.has_dependencies]
    )
    parents = database.read(runs.get_many, list({run.parent.run_id for run in earlier if run.parent}))
    open_parents = {run.id for run in parents.values() if not run.refuses_children}
    in_order = TopologicalSorter({run_id: by_id.keys() & upstreams.get(run_id, ()) for run_id in by_id})
    answers, successors = dict[str, str | NexusError](), dict[str, str]()
    for run_id, run in zip(run_ids(), map(by_id.__getitem__, in_order.static_order()), strict=False):
        try:
            require_managing(database, caller, run)
            if run.runner_of:
                raise Conflict(f"{run.id} is a runner. Its pool starts another when it needs one.")
            if run.retried_by:
                answers[run.id] = run.retried_by
                continue
            if not run.stage.is_final:
                raise Conflict(f"Run {run.id} is still {run.stage}. Cancel it first.")
            if (payload := payloads.get(run.id)) is None:
                raise NotFound(f"Run {run.id} has been deleted.")
            require_right(caller, run.algorithm, run.queue)
            after = tuple(successors.get(each, each) for each in upstreams.get(run.id, ()))
            preparer = preparer_for(run.submitted_by, run.delegated_grants)
            preparer.upstreams.vouch_for(after)
            with context.memory.hold(payload.size if payload.key else 0, f"Retrying run {run.id}"):
                new = preparer.prepare(run_id, _request_of(context, run, payload, after, open_parents))
        except (InvalidRequest, Forbidden, NotFound) as error:
            answers[run.id] = error
            continue
        except Unavailable:
            intake.drop_objects(prepared)
            raise
        successors[run.id] = run_id
        asker = "" if caller.name == run.submitted_by else f", asked for by {caller.title}"
        remark = " ".join(filter(None, (f"It is a retry of run {run.id}{asker}.", new.remark)))
        prepared.append(
            structs.replace(
                new,
                retry_of=run.id,
                sweep_id=run.sweep_id,
                sweep_row=run.sweep_row,
                remark=remark,
                scheduled_time=run.scheduled_time,
                # These destinations were checked once. If one has gone since, the run can still be retried.
                notify=Notify.read(run.notify) if run.notify else None,
            )
        )

    def store(tx: Transaction) -> list[str]:
        stored = store_retries(tx, prepared)
        retried = (by_id[old] for old, new in zip(successors, stored, strict=True) if new == successors[old])
        changes.record(tx, *changes_to_runs(caller, "retry", of_others(caller, retried)))
        return stored

    if prepared:
        stored = context.write(store)
        intake.note_stored(prepared, stored)
        answers.update(zip(successors, stored, strict=True))
    return answers


class Repeat(msgspec.Struct, rename="camel", omit_defaults=True):
    """The fields of a submission that say what a run executes, apart from its parameters."""

    algorithm: str
    queue: str
    priority: int
    tag: str | None = None
    custom_configuration: dict[str, Any] | None = None
    code: Code | None = None
    requirements: tuple[str, ...] = ()


def repeat_of(context: Context, run: Run) -> Repeat:
    configuration = context.configuration(run.configuration_id)
    requirements = configuration.callers_requirements
    code = msgspec.json.decode(run.code, type=Code) if run.code and requirements is not None else None
    return Repeat(
        run.algorithm,
        run.queue,
        run.priority,
        run.tag,
        configuration.overrides,
        code,
        tuple(requirements or ()),
    )


def _request_of(
    context: Context, run: Run, payload: Blob, after: tuple[str, ...], open_parents: Collection[str]
) -> Submission:
    repeat = repeat_of(context, run)
    overrides = repeat.custom_configuration
    return Submission(
        run.algorithm,
        msgspec.Raw(read_whole(context.objects, payload)),
        overrides=msgspec.json.encode(overrides) if overrides else None,
        tag=run.tag,
        parent_id=run.parent.run_id if run.parent and run.parent.run_id in open_parents else None,
        dry_run=run.dry_run,
        queue=run.queue,
        priority=run.priority,
        api_version=run.api_version,
        payload_valid_for=run.payload_valid_for,
        after=after or None,
        not_before=run.not_before,
        is_fresh=True,
        webhook=run.webhook,
        code=repeat.code,
        requirements=repeat.requirements or None,
        despite_failures=run.despite_failures,
        schedule=run.schedule,
    )
