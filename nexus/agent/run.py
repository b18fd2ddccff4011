"""Runs the agent. Each controller has a thread, so that a slow API server never delays a pod's limits."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import prometheus_client
import structlog

from nexus.agent.advertising import Advertiser, Meter
from nexus.agent.cgroups import Cgroups
from nexus.agent.cpu_report import CpuReporter
from nexus.agent.gauges import AgentGauges
from nexus.agent.limits import Limiter
from nexus.agent.mid import MidSettings
from nexus.agent.view import View
from nexus.errors import SetupError
from nexus.kube.cluster import Cluster, ClusterError, Kubelet

log = structlog.get_logger()

STEP_SECONDS = 1
EAGER_STEP_SECONDS = 0.05


@dataclass(frozen=True)
class Options:
    node: str
    kubeconfig: Path | None
    kubelet: Kubelet
    kubelet_root: Path
    cgroup_root: Path
    cpu_folder: Path
    mid: MidSettings
    limits_mid_pods: bool
    metrics_address: tuple[str, int] | None


def run_agent(options: Options) -> None:
    """Run the agent until SIGTERM or SIGINT."""
    cluster, stop = Cluster(options.kubeconfig), threading.Event()
    try:
        cluster.connect()
    except ClusterError as error:
        raise SetupError(
            f"The agent needs its cluster, from a pod or through --kubeconfig: {error}"
        ) from None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    view, cgroups = View(cluster, options.node, stop), Cgroups(options.cgroup_root)
    kubelet = Cluster(options.kubeconfig, kubelet=options.kubelet)
    reporter = CpuReporter(cluster, kubelet, view, options.kubelet_root, options.cpu_folder)
    advertiser = Advertiser(cluster, view, Meter(cgroups), options.mid, lambda: reporter.pinned)
    limiter = Limiter(view, cgroups)

    def rest() -> None:
        stop.wait(min(STEP_SECONDS, options.mid.sample_seconds))

    def await_pods() -> None:
        time.sleep(EAGER_STEP_SECONDS)
        with view.news:
            if view.sign_of_koordinator() or not limiter.may_have_work:
                view.news.wait(STEP_SECONDS)

    controllers = _Controllers(view, stop)
    controllers.start("cpu_report", reporter.step, rest)
    advertising = controllers.start("mid_capacity", advertiser.step, rest, advertiser.withdraw)
    if options.limits_mid_pods:
        controllers.start("mid_limits", limiter.step, await_pods)
    if options.metrics_address:
        _serve_metrics(AgentGauges(view, controllers.problems), *options.metrics_address)
    log.info("agent_started", node=options.node, limits_mid_pods=options.limits_mid_pods)
    sign = None
    while not stop.is_set():
        time.sleep(STEP_SECONDS / 2)
        if sign != (sign := view.sign_of_koordinator()):
            log.info("standing_aside_for_koordinator" if sign else "koordinator_gone", reason=sign)
    advertising.join()
    with suppress(ClusterError):  # Once the agent has stopped, nobody would keep the figure up to date.
        advertiser.withdraw()


class _Controllers:
    def __init__(self, view: View, stop: threading.Event) -> None:
        self.problems: dict[str, str | None] = {}
        self._view, self._stop = view, stop

    def start(
        self,
        name: str,
        step: Callable[[], None],
        rest: Callable[[], None],
        step_aside: Callable[[], None] = lambda: None,
    ) -> threading.Thread:
        def repeat() -> None:
            while not self._stop.is_set():
                if self._view.is_settled:
                    self._perform(name, step_aside if self._view.sign_of_koordinator() else step)
                rest()

        self.problems[name] = None
        thread = threading.Thread(target=repeat, name=name, daemon=True)
        thread.start()
        return thread

    def _perform(self, name: str, step: Callable[[], None]) -> None:
        before, failure = self.problems[name], None
        try:
            step()
        except Exception as error:
            failure = error
        self.problems[name] = problem = (str(failure) or type(failure).__name__) if failure else None
        if problem and problem != before:
            is_bug = not isinstance(failure, ClusterError | OSError | ValueError)
            log.warning("duty_failed", duty=name, reason=problem, exc_info=is_bug and failure)
        elif before and not problem:
            log.info("duty_recovered", duty=name)


def _serve_metrics(gauges: AgentGauges, host: str, port: int) -> None:
    prometheus_client.REGISTRY.register(gauges)
    try:
        prometheus_client.start_http_server(port, host)
    except OSError as error:
        raise SetupError(f"Cannot listen on --host {host} --metrics-port {port}: {error.strerror}") from None
