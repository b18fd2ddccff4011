"""What the benchmarks of launching share: a template, lifted limits, and Jobs for a baseline to create."""

import uuid
from typing import Any

from benchmarks.support.dispatcher import configuration
from nexus.credentials import Credentials, SigningKeys
from nexus.runs.records import AttemptId
from nexus.templates.jobs.render import JobDetails, render_job
from tests.support.manifests import asking, template

TEMPLATES = [template("bench", computeResources=asking("1", "2Gi"))]
LIFTED = ("--max-pending", 1_000_000, "--shard-calls-per-second", 1_000_000)
LAUNCHED = "SELECT launched_at AS at FROM attempts WHERE run_seq > {}"


def jobs_like_ours(count: int) -> list[Any]:
    sample, credentials = (
        configuration("1", "2Gi"),
        Credentials(SigningKeys(["k" * 32]), lambda: "http://127.0.0.1:1"),
    )
    attempts = (AttemptId(str(uuid.uuid4()), 1) for _ in range(count))
    return [
        render_job(sample, JobDetails("baseline", each, "east"), credentials.access_for("bench", each))
        for each in attempts
    ]
