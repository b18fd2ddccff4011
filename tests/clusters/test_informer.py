import threading
import uuid
from contextlib import closing

import pytest

from nexus.kube import informer
from nexus.kube.cluster import Cluster, ClusterError
from nexus.kube.informer import Changed, Listed, list_and_watch
from tests.support.manifests import API_VERSION, workgroup
from tests.support.proxy import Proxy

PATH = f"/apis/{API_VERSION}/namespaces/nexus/nexusalgorithmworkgroups"


class Watched:
    """Five workgroups of a real cluster, watched through a proxy."""

    def __init__(self, control_plane, folder):
        self.control_plane = control_plane
        self.prefix = uuid.uuid4().hex
        self.proxy = Proxy(control_plane.port)
        self.cluster = Cluster(control_plane.write_kubeconfig(folder / "kubeconfig", port=self.proxy.port))
        self.add(*"abcde")
        selector = {"labelSelector": f"test={self.prefix}"}
        self.events = list_and_watch(
            self.cluster, PATH, selector, lambda each: each["metadata"]["name"][-1], threading.Event()
        )

    def add(self, *letters):
        metadata = ({"name": self.prefix + letter, "labels": {"test": self.prefix}} for letter in letters)
        self.control_plane.apply(*(workgroup("", "east") | {"metadata": each} for each in metadata))

    def close(self):
        self.events.close()
        self.cluster.close()
        self.proxy.close()


@pytest.fixture
def watched(control_plane, tmp_path, monkeypatch):
    monkeypatch.setattr(informer, "PAGE_SIZE", 2)
    monkeypatch.setattr(informer, "WATCH_SECONDS", 1)
    with closing(Watched(control_plane, tmp_path)) as watched:
        assert next(watched.events) == Listed(list("abcde"))
        yield watched


def test_changes_follow_the_list(watched):
    watched.add("f")
    watched.control_plane.kubectl("delete", "nexusalgorithmworkgroup", watched.prefix + "a")

    assert [next(watched.events), next(watched.events)] == [Changed("f", False), Changed("a", True)]


def test_the_list_is_repeated_even_when_nothing_goes_wrong(watched, monkeypatch):
    monkeypatch.setattr(informer, "RELIST_SECONDS", 2)

    assert next(watched.events) == Listed(list("abcde"))


def test_a_silent_connection_is_given_up_and_what_was_missed_is_listed(watched):
    watched.proxy.flowing.clear()
    watched.add("f")

    assert "timed out" in str(next(watched.events))
    watched.proxy.cut()
    watched.proxy.flowing.set()
    assert next(watched.events) == Listed(list("abcdef"))


def test_a_version_that_is_too_old_leads_to_a_new_list(watched, monkeypatch):
    watch = informer._watch
    with pytest.raises(ClusterError) as too_old:
        list(watch(watched.cluster, PATH, {}, "1"))
    assert too_old.value.status == 410

    monkeypatch.setattr(informer, "_watch", lambda *arguments: watch(*arguments[:-1], "1"))

    assert next(watched.events) == Listed(list("abcde"))
