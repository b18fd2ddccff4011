"""Keeps the signing keys of all of an installation's pods in a Secret, which the first pod fills.

A chart cannot make the key, because a tool that renders it without a cluster would get a new one every time.
"""

import base64
import secrets

from nexus.kube.cluster import Cluster, ClusterError

FIELD = "signing-keys"
FILLED_BY_US = "nexus.runs/generated"


def shared_keys(cluster: Cluster, namespace: str, name: str) -> bytes:
    path = f"/api/v1/namespaces/{namespace}/secrets/{name}"
    secret = cluster.call("GET", path)
    if not secret.get("data", {}).get(FIELD):
        # The version makes the write fail if another pod has filled the Secret since it was read.
        metadata = {
            "resourceVersion": secret["metadata"]["resourceVersion"],
            "annotations": {FILLED_BY_US: "true"},
        }
        change = {"metadata": metadata, "stringData": {FIELD: secrets.token_urlsafe(48)}}
        try:
            secret = cluster.call("PATCH", path, body=change)
        except ClusterError as error:
            if error.status != 409:
                raise
            return shared_keys(cluster, namespace, name)
    return base64.b64decode(secret["data"][FIELD])
