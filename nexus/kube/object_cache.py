"""Caches one namespace's Secrets, ConfigMaps, templates and workgroups, and makes calls on them."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

import structlog

from nexus.kube.cluster import Cluster, ClusterError, Object
from nexus.kube.informer import MAX_PAUSE_SECONDS, Changed, Listed, list_and_watch
from nexus.kube.reserved import behind_token
from nexus.sync.rules.digests import CONTENT, RESOURCE_KINDS, ObjectDigest, digest_object, reserved_among
from nexus.templates.models import API_VERSION
from nexus.templates.needs import SECRET, kind_and_name

log = structlog.get_logger()

NOT_YET_LISTED = "it has not answered yet"

# Helm keeps a large Secret for each revision of each release.
_SELECTORS = {SECRET: {"fieldSelector": "type!=helm.sh/release.v1"}}


@dataclass(frozen=True)
class View:
    revision: int  # The revision grows with every change.
    digests: Mapping[str, ObjectDigest]
    outages: Mapping[str, str]  # By kind, this says why the cached objects may be out of date.
    never_listed: frozenset[str]  # Nothing at all is known of these kinds.
    reserved: frozenset[str] = frozenset()  # These items are Nexus's own.


def no_crd(kind: str) -> str:
    return f"it has no CRD for {kind}"


class ObjectCache:
    """The cache of one namespace. Nothing is watched until the first call of `view`."""

    def __init__(self, cluster: Cluster, namespace: str, *, with_resources: bool = True) -> None:
        """Without `with_resources`, templates and workgroups are left out."""
        kinds = [kind for kind in CONTENT if with_resources or kind not in RESOURCE_KINDS]
        self.namespace = namespace
        self._listeners: WeakSet[threading.Event] = WeakSet()  # Each listener is set on any change.
        self._cluster = cluster
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._unwatched = list(kinds)
        self._digests: dict[str, dict[str, ObjectDigest]] = {kind: {} for kind in kinds}
        self._outages = dict.fromkeys(kinds, NOT_YET_LISTED)
        self._never_listed = frozenset(kinds)
        self._revision = 0
        self._view = View(-1, {}, {}, frozenset())

    def view(self, listener: threading.Event | None = None) -> View:
        with self._lock:
            if listener:
                self._listeners.add(listener)
            while self._unwatched:
                threading.Thread(
                    target=self._follow, args=[self._unwatched.pop()], name="object cache", daemon=True
                ).start()
            if self._view.revision != self._revision:
                digests = {item: each for kind in self._digests.values() for item, each in kind.items()}
                reserved = reserved_among(digests, behind_token(self._cluster, self.namespace))
                self._view = View(self._revision, digests, dict(self._outages), self._never_listed, reserved)
            return self._view

    def get(self, item: str) -> Object | None:
        try:
            return self._cluster.call("GET", self._path_of(item))
        except ClusterError as error:
            if error.status == 404:
                return None
            raise

    def create(self, document: Object) -> Object:
        return self._cluster.call("POST", self._path_of(document["kind"]), body=document)

    def replace(self, item: str, document: Object) -> Object:
        """Replace an object. This fails if the object has changed since the document's `resourceVersion`."""
        return self._cluster.call("PUT", self._path_of(item), body=document)

    def delete(self, item: str, as_read: Object) -> None:
        """Delete an object, but not what it owns.

        This fails if it has changed since it was read, and so may no longer be ours.
        """
        seen = {field: as_read["metadata"][field] for field in ("uid", "resourceVersion")}
        policy = "Orphan" if kind_and_name(item)[0] in RESOURCE_KINDS else "Background"
        self._cluster.call(
            "DELETE", self._path_of(item), body={"preconditions": seen, "propagationPolicy": policy}
        )

    def set_status(self, item: str, status: Object) -> None:
        self._cluster.call("PATCH", f"{self._path_of(item)}/status", body={"status": status})

    def add_event(self, event: Object) -> None:
        self._cluster.call("POST", self._path_of("Event"), body=event)

    def close(self) -> None:
        with self._lock:
            self._stop.set()
            self._note_change()

    def _path_of(self, kind_or_item: str) -> str:
        kind, name = kind_and_name(kind_or_item)
        group = f"/apis/{API_VERSION}" if kind in RESOURCE_KINDS else "/api/v1"
        return f"{group}/namespaces/{self.namespace}/{kind.lower()}s/{name}".rstrip("/")

    def _follow(self, kind: str) -> None:
        path, query = self._path_of(kind), _SELECTORS.get(kind, {})
        while not self._stop.is_set():
            try:
                for event in list_and_watch(
                    self._cluster, path, query, partial(digest_object, kind), self._stop
                ):
                    self._apply(kind, event)
            except Exception as error:
                log.exception("watch_failed", kind=kind)
                self._apply(
                    kind, ClusterError(f"{type(error).__name__} in the server; its log has the details")
                )
                self._stop.wait(MAX_PAUSE_SECONDS)

    def _apply(self, kind: str, event: Listed[ObjectDigest] | Changed[ObjectDigest] | ClusterError) -> None:
        with self._lock:
            match event:
                case ClusterError():
                    lacks_crd = event.status == 404 and kind in RESOURCE_KINDS
                    self._outages[kind] = no_crd(kind) if lacks_crd else str(event)
                case Listed(digests):
                    self._digests[kind] = {digest.item: digest for digest in digests}
                    self._outages.pop(kind, None)
                    self._never_listed -= {kind}
                case Changed(digest, deleted=True):
                    self._digests[kind].pop(digest.item, None)
                case Changed(digest):
                    self._digests[kind][digest.item] = digest
            self._note_change()

    def _note_change(self) -> None:
        self._revision += 1
        for listener in self._listeners:
            listener.set()
