"""Launch: claim a batch of one shard's attempts and create their Jobs."""

from concurrent.futures import Executor
from functools import partial

import structlog

from nexus.controllers.commit import Launched, commit
from nexus.errors import Unavailable
from nexus.runs.records import PlacementConstraints
from nexus.runs.stages import Propagation
from nexus.runtime.context import AT_ONCE, Context, Pause
from nexus.service.submit.sources import withdraw_outdated_memos
from nexus.shards.protocol import JobRefused, OutdatedJob, Shard, ShardUnavailable
from nexus.store.transitions import launches
from nexus.store.transitions.launches import Claim
from nexus.templates.job import Placement, render_job

log = structlog.get_logger()

BATCH = 64
CLAIM_SECONDS = 20
# A create that began later than this before its claim's end could be overtaken while under way.
CALL_SECONDS = 13


def launch(context: Context, shard: Shard, calls: Executor) -> Pause:
    # No more than the shard's rate limit lets through well before the claims run out.
    batch = int(min(BATCH, shard.calls_per_second))
    claims = context.write(launches.claim, shard.terms.name, context.holder, batch, CLAIM_SECONDS)
    if claims:
        withdraw_outdated_memos(context, shard.terms, [claim.run for claim in claims])
        results = calls.map(partial(_create, context, shard), claims)
        commit(context, shard.terms.name, list(zip(claims, results, strict=True)))
    return AT_ONCE if len(claims) == batch else None


def _create(context: Context, shard: Shard, claim: Claim) -> Launched:
    run = claim.run
    if context.database.clock() > claim.expires_at - CALL_SECONDS:
        return ShardUnavailable("the shard is slow to answer")
    try:
        if run.stage.is_final:  # It was reported on meanwhile: adopt its Job if it has one, but start none.
            found = shard.find(claim.attempt)
            return found.uid if found else None
        configuration = context.configuration(run.configuration_id)
        constraints = run.attempt.constraints if run.attempt else PlacementConstraints()
        placement = Placement(
            context.installation,
            claim.attempt,
            shard.terms.name,
            run.parent,
            claim.owner,
            run.retry_budget,
            constraints,
            run.attempt.assigned_at if run.attempt else None,
        )
        access = context.credentials.access_for(run.algorithm, claim.attempt, bool(run.has_dependencies))
        try:
            return shard.create(render_job(configuration, placement, access), configuration.folder)
        except OutdatedJob as outdated:
            shard.remove(claim.attempt.job_name, outdated.uid, Propagation.ORPHAN)
            return ShardUnavailable(str(outdated))
    except (JobRefused, ShardUnavailable) as error:
        return error
    except Unavailable as error:
        return ShardUnavailable(str(error))
    except Exception as error:  # The Jobs of the rest of the batch exist, and must be recorded.
        log.exception("launch_failed", run=run.id)
        return ShardUnavailable(f"{type(error).__name__} in the server; its log has the details")
