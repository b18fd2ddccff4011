"""The labels on a Job and its pods. Ours say whose Job it is, which its name alone cannot prove."""

import hashlib
from collections.abc import Mapping

from nexus import __version__
from nexus.runs.records import AttemptId
from nexus.templates.models import API_GROUP

INSTALLATION = "nexus.runs/installation"
RUN_ID = "nexus.runs/run-id"
ATTEMPT = "nexus.runs/attempt"
QUEUE = "nexus.runs/queue"
OUR_ALGORITHM = "nexus.runs/algorithm"
ASSIGNED_AT = "nexus.runs/assigned-at"
FINISHED = "nexus.runs/finished"  # This is set on the Job once its run has ended by a report.
INTERRUPTED = "nexus.runs/interrupted"  # This is set on a Job that Nexus has suspended, to requeue its run.
GANG = "nexus.runs/gang"  # This is set on a gang's Job and pods, to the number of members.
ALGORITHM = f"{API_GROUP}/algorithm-template-name"
ANY_RUN = f"{API_GROUP}/nexus-component=algorithm-run"  # This selects upstream's Jobs too.

_MAX_LABEL_VALUE = 63


def job_labels(installation: str, algorithm: str, queue: str, attempt: AttemptId) -> dict[str, str]:
    return {
        ALGORITHM: _fit(algorithm),
        f"{API_GROUP}/nexus-component": "algorithm-run",
        f"{API_GROUP}/nexus-version": f"{__version__}-python",
        OUR_ALGORITHM: _fit(algorithm),
        QUEUE: _fit(queue),
        INSTALLATION: installation,
        RUN_ID: attempt.run_id,
        ATTEMPT: str(attempt.number),
    }


def attempt_of(labels: Mapping[str, str], installation: str) -> AttemptId | None:
    """Return the attempt to which a Job belongs, or None if the Job is not this installation's."""
    if labels.get(INSTALLATION) == installation and RUN_ID in labels and labels.get(ATTEMPT, "").isdecimal():
        return AttemptId(labels[RUN_ID], int(labels[ATTEMPT]))
    return None


def time_label(moment: float | None) -> str | None:
    return None if moment is None else f"{moment:.6f}"


def is_outdated(found: str | None, wanted: str | None) -> bool:
    """Whether a Job's `ASSIGNED_AT` label shows that it was made for another attempt of the same number.

    A database that is restored from a backup forgets its newest attempts, and then uses their numbers again.
    """
    return None not in (found, wanted) and found != wanted


def _fit(name: str) -> str:
    """Shorten a name to fit a label. The digest keeps shortened names apart."""
    if len(name) <= _MAX_LABEL_VALUE:
        return name
    digest = hashlib.blake2b(name.encode(), digest_size=5).hexdigest()
    return f"{name[: _MAX_LABEL_VALUE - len(digest) - 1]}-{digest}"
