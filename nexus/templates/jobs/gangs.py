"""What a gang's Job needs beyond an ordinary one, and the Service that gives its members their names."""

from typing import Any

from nexus.runs.records import AttemptId
from nexus.templates.jobs.labels import GANG

# One Service serves all the gangs of a namespace, so no crash can leave a Job without one, or one behind.
SERVICE_NAME = "nexus-gangs"
MEMBER = "nexus.runs/gang-member"
SERVICE: dict[str, Any] = {
    "metadata": {"name": SERVICE_NAME},
    # Members must find each other before they are ready, since they may need each other to become so.
    "spec": {"clusterIP": "None", "selector": {MEMBER: "true"}, "publishNotReadyAddresses": True},
}
INDEX = "batch.kubernetes.io/job-completion-index"
INDEX_FIELD = f"metadata.annotations['{INDEX}']"
MASTER_PORT = 29500  # This is PyTorch's default.
# A member's addresses have this and its rank after the token, by which the server knows who is calling.
RANK_MARK = "~"


def labels_of(replicas: int) -> dict[str, str]:
    return {GANG: str(replicas), MEMBER: "true"}


def job_fields(replicas: int) -> dict[str, Any]:
    """Kubernetes would replace a failed member alone, so the Job fails at once and Nexus makes another."""
    return {"completionMode": "Indexed", "completions": replicas, "parallelism": replicas, "backoffLimit": 0}


def variables_of(attempt: AttemptId, replicas: int) -> list[dict[str, Any]]:
    peers = [f"{attempt.job_name}-{rank}.{SERVICE_NAME}" for rank in range(replicas)]
    values = {
        "WORLD_SIZE": replicas,
        "MASTER_ADDR": peers[0],
        "MASTER_PORT": MASTER_PORT,
        "NEXUS_PEERS": ",".join(peers),
    }
    return [
        {"name": "RANK", "valueFrom": {"fieldRef": {"fieldPath": INDEX_FIELD}}},
        *({"name": name, "value": str(value)} for name, value in values.items()),
    ]
