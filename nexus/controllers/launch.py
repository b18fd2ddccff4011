"""Launch: create the Jobs of a batch of one shard's attempts.

Only the holder of the shard's lease launches. A Job is named after its attempt, so if a launcher dies and
its successor repeats a create, that create meets the first Job and adopts it.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

import structlog

from nexus.controllers.commit import Launched, commit
from nexus.errors import Unavailable
from nexus.runs.records import AttemptId, PlacementConstraints
from nexus.runs.stages import Propagation
from nexus.runtime.context import AT_ONCE, Context, Pause
from nexus.service.submit.local_files import content_version
from nexus.service.submit.sources import withdraw_outdated_memos
from nexus.shards.protocol import JobRefused, OutdatedJob, Shard, ShardUnavailable
from nexus.store.queries.work import launches
from nexus.store.queries.work.launches import Launch
from nexus.templates.jobs.render import JobDetails, render_job

log = structlog.get_logger()

BATCH = 64
# A create takes at most this long, so none is begun later than this before its launch expires.
CALL_SECONDS = 13


def launch(context: Context, shard: Shard, calls: Executor) -> Pause:
    # A batch is no larger than the shard's rate limit lets through well before its launches expire.
    batch, name, quarantine = int(min(BATCH, shard.calls_per_second)), shard.terms.name, context.quarantine
    found = context.read(launches.due, name, batch + quarantine.size("commit"))
    due = [each for each in found if not quarantine.holds("commit", each.attempt.job_name)][:batch]
    if not due:
        return None
    withdraw_outdated_memos(context, shard.terms, [each.run for each in due])
    versions = _local_versions(context, due) if shard.terms.is_local else {}
    results = calls.map(partial(_create, context, shard), due)
    unwanted = commit(
        context, shard, dict(zip((each.attempt for each in due), results, strict=True)), versions
    )
    namespaces = {each.attempt: each.namespace for each in due}
    for attempt, uid in unwanted.items():
        with suppress(ShardUnavailable):  # The supervisor also removes such Jobs, once a listing shows them.
            shard.within(namespaces[attempt]).remove(attempt.job_name, uid, Propagation.BACKGROUND)
    return AT_ONCE if len(due) == batch else None


def _local_versions(context: Context, due: Sequence[Launch]) -> dict[AttemptId, str]:
    """Return the version of the files that each Job is about to use. A runner tells its own."""
    jobs, versions = [each for each in due if not (each.run.code or each.run.runner_of)], {}
    for configuration_id in {each.run.configuration_id for each in jobs}:
        with suppress(Exception):  # A configuration that cannot be read fails its launches, with the cause.
            versions[configuration_id] = content_version(context.configuration(configuration_id))
    return {each.attempt: version for each in jobs if (version := versions.get(each.run.configuration_id))}


def _create(context: Context, shard: Shard, launch: Launch) -> Launched:
    run, jobs = launch.run, shard.within(launch.namespace)
    if context.database.clock() > launch.expires_at - CALL_SECONDS:
        return ShardUnavailable("the shard is slow to answer")
    try:
        if run.stage.is_final:  # It was reported on meanwhile: adopt its Job if it has one, but start none.
            found = jobs.find(launch.attempt)
            return found.uid if found else None
        configuration = context.configuration(run.configuration_id)
        constraints = run.attempt.constraints if run.attempt else PlacementConstraints()
        details = JobDetails(
            context.installation,
            launch.attempt,
            shard.terms.name,
            run.parent,
            launch.owner,
            run.retry_budget,
            constraints,
            run.attempt.assigned_at if run.attempt else None,
            run.code,
            run.queue,
            run.scheduled_time,
        )
        access = context.credentials.access_for(run.algorithm, launch.attempt, bool(run.has_dependencies))
        try:
            return jobs.create(render_job(configuration, details, access), configuration.folder)
        except OutdatedJob as outdated:
            jobs.remove(launch.attempt.job_name, outdated.uid, Propagation.ORPHAN)
            return ShardUnavailable(str(outdated))
    except (JobRefused, ShardUnavailable) as error:
        return error
    except Unavailable as error:
        return ShardUnavailable(str(error))
    except Exception as error:  # The Jobs of the rest of the batch exist, and must be recorded.
        log.exception("launch_failed", run=run.id)
        return ShardUnavailable(f"{type(error).__name__} in the server; its log has the details")
