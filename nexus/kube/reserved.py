"""Finds out which objects of a namespace are Nexus's own: from the chart's lists, and from our own token."""

import math
import time

import jwt

from nexus.kube.cluster import Cluster, ClusterError
from nexus.kube.informer import list_all
from nexus.templates.jobs.render import Manifest
from nexus.templates.jobs.reserved import (
    ACCOUNT,
    RESERVED_LABEL,
    is_reserved,
    items_named_by,
    listed_in,
    why_refused,
    without_our_account,
)
from nexus.templates.needs import SECRET, item_of

FRESH_SECONDS = 10


class UsesReserved(Exception):
    pass


class ReservedObjects:
    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._listed: frozenset[str] = frozenset()
        self._listed_at = -math.inf

    def vet(self, job: Manifest) -> Manifest:
        """Return the Job to create, or raise `UsesReserved`."""
        listed = self._read_lists() if items_named_by(job) else frozenset()
        reserved = listed | behind_token(self._cluster, self._namespace)
        job = without_our_account(job, reserved)
        for item in sorted(items_named_by(job)):
            if is_reserved(item, reserved):
                raise UsesReserved(why_refused(item))
        return job

    def _read_lists(self) -> frozenset[str]:
        if (now := time.monotonic()) > self._listed_at + FRESH_SECONDS:
            path = f"/api/v1/namespaces/{self._namespace}/configmaps"
            try:
                lists, _ = list_all(self._cluster, path, {"labelSelector": RESERVED_LABEL}, listed_in)
                self._listed = frozenset().union(*lists)
            except ClusterError as error:
                # The chart grants this right with its list. `nexus doctor` names an account that lacks it.
                if error.status != 403:
                    raise
            self._listed_at = now
        return self._listed


def behind_token(cluster: Cluster, namespace: str) -> frozenset[str]:
    """Return the account as which we last called the cluster, and the Secret that holds its token."""
    try:
        claims = jwt.decode(cluster.last_token, options={"verify_signature": False})
    except jwt.PyJWTError:
        return frozenset()
    subject, prefix = str(claims.get("sub")), f"system:serviceaccount:{namespace}:"
    if not subject.startswith(prefix):
        return frozenset()
    secret = claims.get("kubernetes.io/serviceaccount/secret.name")
    return frozenset(
        [item_of(ACCOUNT, subject.removeprefix(prefix)), *([item_of(SECRET, secret)] if secret else [])]
    )
