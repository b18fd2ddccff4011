"""Finds where the database and a shard disagree. It reads the shard itself, and changes nothing unasked."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct, structs

from nexus.runs.stages import AWAITING_REMOVAL, WITH_LIVE_JOB, AttemptState, Propagation
from nexus.shards.protocol import AnyJob, Jobs, Shard
from nexus.store import migrate
from nexus.store.database import Database
from nexus.store.queries import attempts
from nexus.store.queries.attempts import Recorded
from nexus.store.queries.fleet.namespaces import of_shard
from nexus.templates.jobs.labels import INSTALLATION, RUN_ID, attempt_of

# Clean-up that is less late than this is taken to be under way.
OVERDUE_SECONDS = 60


class Kind(StrEnum):
    LEFTOVER_JOB = "leftover-job"
    UNKNOWN_JOB = "unknown-job"
    RUN_WITHOUT_JOB = "run-without-job"


class Discrepancy(Struct, frozen=True):
    kind: Kind
    shard: str
    job: str
    uid: str
    run: str | None
    is_running: bool
    why: str
    namespace: str | None = None  # This is set for a queue's own namespace.


def audit(database: Database, shard: Shard) -> list[Discrepancy]:
    namespaces = () if shard.terms.is_local else sorted(database.read(of_shard, shard.terms.name))
    return [
        structs.replace(found, namespace=namespace)
        for namespace in (None, *namespaces)
        for found in _audit(database, shard.terms.name, shard.within(namespace), namespace)
    ]


def _audit(database: Database, name: str, shard: Jobs, namespace: str | None) -> list[Discrepancy]:
    installation = database.read(migrate.installation_id)
    # An attempt is stored before its Job is made, so in this order a new Job is never taken for unknown.
    jobs = shard.inventory()
    recorded = database.read(attempts.of_runs, list({job.labels.get(RUN_ID, "") for job in jobs}))
    found = []
    for job in jobs:
        attempt = attempt_of(job.labels, installation)
        record = recorded.get(attempt) if attempt else None
        # The record's shard is not compared, because two kubeconfigs may lead to one cluster.
        if attempt is None or record is None:
            run_id, kind, why = None, Kind.UNKNOWN_JOB, _whose(job, installation)
        # The Job may have been cleaned up since the listing.
        elif (unwanted := _why_unwanted(job, record, database.clock())) and shard.find(attempt):
            run_id, kind, why = attempt.run_id, Kind.LEFTOVER_JOB, unwanted
        else:
            continue
        found.append(Discrepancy(kind, name, job.name, job.uid, run_id, not job.ended, why))
    return [*found, *_runs_without_jobs(database, name, shard, namespace, {job.uid for job in jobs})]


def delete(shard: Shard, job: Discrepancy) -> bool:
    """Delete a Job.

    Call again until this returns True. Jobs that it owns are spared, since each is judged by itself.
    """
    return shard.within(job.namespace).remove(job.job, job.uid, Propagation.ORPHAN)


def _whose(job: AnyJob, installation: str) -> str:
    if INSTALLATION not in job.labels:
        return "It has no installation's label, so upstream Nexus made it."
    if job.labels[INSTALLATION] != installation:
        return f"It belongs to another installation, {job.labels[INSTALLATION]}."
    return "It has this installation's label, but the database has no such attempt. Was that restored?"


def _why_unwanted(job: AnyJob, record: Recorded, now: float) -> str | None:
    if record.state is AttemptState.ASSIGNED:
        return None
    if job.uid != record.job_uid:
        return "It is not the Job that was recorded for its attempt."
    if record.state is AttemptState.REMOVED:
        return "Its attempt has ended, and its Job was thought to be gone."
    overdue = now - (record.kept_until or 0)
    if record.state in AWAITING_REMOVAL and record.run_is_final and overdue > OVERDUE_SECONDS:
        return "Its run has ended, and its removal is overdue."
    return None


def _runs_without_jobs(
    database: Database, name: str, shard: Jobs, namespace: str | None, listed: set[str]
) -> Iterator[Discrepancy]:
    for attempt, uid in database.read(attempts.with_live_jobs, name, namespace).items():
        # A Job that is found only now is newer than the listing.
        if uid in listed or ((job := shard.find(attempt)) and job.uid == uid):
            continue
        record = database.read(attempts.of_runs, [attempt.run_id]).get(attempt)
        # Otherwise the attempt has ended since, and was cleaned up.
        if record and record.state in WITH_LIVE_JOB:
            why = "Its Job is gone. The run fails once a server or worker watches this shard."
            yield Discrepancy(Kind.RUN_WITHOUT_JOB, name, attempt.job_name, uid, attempt.run_id, False, why)
