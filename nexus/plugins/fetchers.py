"""pipego's two fetchers. Each gives a node the facts `allocatable` and `requested`."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Annotated, Any

import msgspec
import psutil
import structlog
from pydantic import Field, validate_call

from nexus.outgoing import HttpClient
from nexus.placement import Node, ShardFacts
from nexus.placement.amounts import CPU, MEMORY, STORAGE
from nexus.plugins.models import HttpAddress

log = structlog.get_logger()

HOST_LABEL = "kubernetes.io/hostname"
CPU_SAMPLE_SECONDS = 10
FIRST_SAMPLE_SECONDS = 0.2
CALLS_AT_ONCE = 32

Facts = dict[str, Any]


class LocalHost:
    """A fetcher that gives every node the figures of the machine that this runs on."""

    def __init__(self) -> None:
        self._cpu = _cpu_meter()

    def fetch(self, shard: ShardFacts, nodes: Sequence[Node]) -> list[Facts]:
        millicores, memory = (psutil.cpu_count() or 1) * 1000, psutil.virtual_memory()
        disk = psutil.disk_usage("/home" if os.path.ismount("/home") else "/")
        allocatable = {CPU: millicores, MEMORY: memory.total, STORAGE: disk.total}
        requested = {CPU: int(millicores * self._cpu.percent / 100), MEMORY: memory.used, STORAGE: disk.used}
        return [{"allocatable": allocatable, "requested": requested}] * len(nodes)


class _CpuMeter:
    """Samples the CPU in the background, so that no request waits for a sample."""

    def __init__(self) -> None:
        self.percent = psutil.cpu_percent(FIRST_SAMPLE_SECONDS)
        threading.Thread(target=self._sample, name="cpu meter", daemon=True).start()

    def _sample(self) -> None:
        while True:
            self.percent = psutil.cpu_percent(CPU_SAMPLE_SECONDS)


_cpu_meter = cache(_CpuMeter)


class _Resource(msgspec.Struct):
    cpu: int = msgspec.field(default=0, name="milliCPU")
    memory: int = 0
    storage: int = 0

    @property
    def amounts(self) -> dict[str, int]:
        return {CPU: self.cpu, MEMORY: self.memory, STORAGE: self.storage}


class _Stock(msgspec.Struct, rename="camel"):
    allocatable_resource: _Resource
    requested_resource: _Resource = msgspec.field(default_factory=_Resource)


class MetalFlow:
    """Asks an inventory service about each node's host. A node of which it says nothing gets no facts."""

    @validate_call
    def __init__(
        self, url: HttpAddress | None = None, timeout: Annotated[float, Field(gt=0, le=10)] = 2
    ) -> None:
        if url is None:  # A file that was written for pipego has no address, because pipego's is fixed.
            log.warning("inventory_has_no_address", plugin="MetalFlow", fix="give it `args: {url: http://…}`")
        self._url, self._timeout = url, timeout
        self._http = HttpClient(timeout, uses_proxy=False, idle_connections=CALLS_AT_ONCE)

    def fetch(self, shard: ShardFacts, nodes: Sequence[Node]) -> list[Facts] | None:
        if not self._url:
            return None
        hosts = [node.labels.get(HOST_LABEL, node.name) if node.is_real else "" for node in nodes]
        pool = ThreadPoolExecutor(CALLS_AT_ONCE, "inventory")
        calls = {host: pool.submit(self._ask, self._url, host) for host in set(hosts) - {""}}
        done = wait(calls.values(), self._timeout).done
        pool.shutdown(wait=False, cancel_futures=True)
        known = {host: call.result() for host, call in calls.items() if call in done and not call.exception()}
        if failed := sorted(calls.keys() - known.keys()):
            reason = str(calls[failed[0]].exception()) if calls[failed[0]] in done else "no answer in time"
            log.warning("inventory_failed", hosts=len(failed), first=failed[0][:100], reason=reason[:200])
        return [known.get(host, {}) for host in hosts]

    def _ask(self, url: str, host: str) -> Facts:
        answer = self._http.call("GET", url, params={"address": host})
        if answer.status != 200:
            raise OSError(f"it answered HTTP {answer.status}")
        stock = msgspec.json.decode(answer.body, type=_Stock, strict=False)
        return {
            "allocatable": stock.allocatable_resource.amounts,
            "requested": stock.requested_resource.amounts,
        }
