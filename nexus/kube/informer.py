"""List and watch: the one loop that keeps any kind of resource current.

The client's own informer does not page, and reconnects in a hot loop on a server error.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import structlog

from nexus.kube.cluster import Cluster, ClusterError, Object, Query

log = structlog.get_logger()

T = TypeVar("T")

PAGE_SIZE = 500
WATCH_SECONDS = 30
RELIST_SECONDS = 300
MIN_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 10


@dataclass(frozen=True)
class Listed(Generic[T]):
    items: list[T]


@dataclass(frozen=True)
class Changed(Generic[T]):
    item: T
    deleted: bool


def list_and_watch(
    cluster: Cluster, path: str, query: Query, digest: Callable[[Object], T], stop: threading.Event
) -> Iterator[Listed[T] | Changed[T] | ClusterError]:
    """Yield a full list, then its changes, and so on until `stop`. After an error comes a new list.

    `digest` keeps what is needed of each object, so that a long list is never in memory whole.
    """
    pause = MIN_PAUSE_SECONDS
    while not stop.is_set():
        began = time.monotonic()
        try:
            items, version = list_all(cluster, path, query, digest)
            yield Listed(items)
            while not stop.is_set() and time.monotonic() < began + RELIST_SECONDS:
                opened = time.monotonic()
                for event in _watch(cluster, path, query, version):
                    version = event["object"]["metadata"]["resourceVersion"]
                    for item in _digested(digest, [event["object"]]) if event["type"] != "BOOKMARK" else ():
                        yield Changed(item, event["type"] == "DELETED")
                stop.wait(opened + MIN_PAUSE_SECONDS - time.monotonic())
        except ClusterError as error:
            if error.status != 410:  # A 410 is expected: the version that we held has been compacted away.
                yield error
            worked_for_a_while = time.monotonic() - began > WATCH_SECONDS
            pause = MIN_PAUSE_SECONDS if worked_for_a_while else min(pause * 2, MAX_PAUSE_SECONDS)
            stop.wait(max(pause, error.retry_after))


def follow(
    cluster: Cluster,
    stop: threading.Event,
    news: threading.Condition,
    path: str,
    query: Query,
    digest: Callable[[Object], T],
    apply: Callable[[Listed[T] | Changed[T] | ClusterError], None],
) -> None:
    """Apply each event while holding `news`, and notify whoever waits on it.

    This needs a thread of its own.
    """
    while not stop.is_set():
        try:
            for event in list_and_watch(cluster, path, query, digest, stop):
                with news:
                    apply(event)
                    news.notify()
        except Exception:
            log.exception("watch_failed")
            stop.wait(MAX_PAUSE_SECONDS)


def list_all(cluster: Cluster, path: str, query: Query, digest: Callable[[Object], T]) -> tuple[list[T], str]:
    """Return every object, and the version from which to watch."""
    items: list[T] = []
    position: Query = {}
    while True:
        page = cluster.call("GET", path, {**query, "limit": PAGE_SIZE, **position})
        if "metadata" not in page:
            raise ClusterError(f"the answer to {path} is not a list")
        items += _digested(digest, page.get("items") or [])
        # With a selector a page can be empty and still not be the last.
        if not page["metadata"].get("continue"):
            return items, page["metadata"]["resourceVersion"]
        position = {"continue": page["metadata"]["continue"]}


def _digested(digest: Callable[[Object], T], objects: Iterable[Object]) -> Iterator[T]:
    """Digest each object.

    An object that we cannot read is left out, so that it does not hide all the others.
    """
    for each in objects:
        try:
            yield digest(each)
        except Exception:
            log.exception("object_not_understood", name=each.get("metadata", {}).get("name"))


def _watch(cluster: Cluster, path: str, query: Query, version: str) -> Iterator[Object]:
    watch = {"watch": "true", "resourceVersion": version, "allowWatchBookmarks": "true"}
    # The server ends each watch by itself, so one that lasts longer means that the connection is dead.
    for event in cluster.stream(path, {**query, **watch, "timeoutSeconds": WATCH_SECONDS}, WATCH_SECONDS + 5):
        if event["type"] == "ERROR":
            raise ClusterError(
                event["object"].get("message", "the watch failed"), event["object"].get("code")
            )
        yield event
