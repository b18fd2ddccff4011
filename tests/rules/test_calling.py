import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nexus.kube.cluster import Cluster, ClusterError


def test_many_threads_can_retry_calls_at_once(monkeypatch):
    def fail(*_):
        raise ClusterError("no answer")

    def call(_):
        with pytest.raises(ClusterError):
            Cluster(None).call("GET", "/")

    monkeypatch.setattr(Cluster, "_exchange", fail)
    monkeypatch.setattr("time.sleep", lambda _: None)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(call, range(2000)))
    finally:
        sys.setswitchinterval(interval)
