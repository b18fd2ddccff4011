"""Sets cgroup limits on our own Mid pods. To the kubelet they are BestEffort, and have no limit.

The values follow Koordinator's rules for its batch tier. Koordinator has no rules for Mid.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nexus.agent.cgroups import PERIOD, UNLIMITED, Cgroups, Limits
from nexus.agent.view import Container, Pod, View
from nexus.placement.amounts import MEMORY
from nexus.placement.cpusets import read_annotation
from nexus.templates.tiers import RESOURCES

MID_CPU, MID_MEMORY = RESOURCES["mid"].values()
NORMALISATION = "node.koordinator.sh/cpu-normalization-ratio"
CHECK_SECONDS = 5
EAGER_SECONDS = 30
MIN_SHARES, MAX_SHARES, MIN_QUOTA = 2, 262_144, 1000


def limits_of(containers: Sequence[Container], ratio: float = 1) -> Limits:
    """Return the cgroup limits for one container, or for all the containers of a pod."""
    shares = sum(each.requests.get(MID_CPU, 0) for each in containers) * 1024 // 1000
    cpus, memories = ([each.limits.get(name, 0) for each in containers] for name in (MID_CPU, MID_MEMORY))
    quota = max(MIN_QUOTA, math.ceil(sum(cpus) * PERIOD // 1000 / max(1, ratio)))
    return Limits(
        min(MAX_SHARES, max(MIN_SHARES, shares)),
        quota if all(cpus) else UNLIMITED,
        sum(memories) if all(memories) else UNLIMITED,
    )


def is_to_be_limited(pod: Pod) -> bool:
    return pod.is_ours and pod.is_live and pod.tier == "mid" and any(map(_is_mid, pod.containers))


class Limiter:
    def __init__(self, view: View, cgroups: Cgroups) -> None:
        self._view, self._cgroups = view, cgroups
        # By UID, this has each pod as it was when it was limited, and what went wrong.
        self._limited: dict[str, tuple[Pod, str | None]] = {}
        self._first_seen: dict[str, float] = {}
        self._checked_at = -math.inf
        self._seen = view.pods.items

    @property
    def may_have_work(self) -> bool:
        """Return whether a pod may need limits.

        A pod's cgroup is made before its containers start, so polling for it leaves them no time without
        limits.
        """
        lately = time.monotonic() - EAGER_SECONDS
        is_awaited = any(uid not in self._limited and at > lately for uid, at in self._first_seen.items())
        return is_awaited or self._view.pods.items is not self._seen

    def step(self) -> None:
        """Limit the pods that were last seen, even while the API server is unreachable."""
        self._seen = self._view.pods.items
        now, pods = time.monotonic(), list(filter(is_to_be_limited, self._seen.values()))
        self._first_seen = {pod.uid: self._first_seen.get(pod.uid, now) for pod in pods}
        # The runtime may write its own values again, as when the kubelet moves a container to other CPUs.
        if is_due := now >= self._checked_at + CHECK_SECONDS:
            self._checked_at = now
        self._limited = {
            uid: each for uid, each in self._limited.items() if uid in self._first_seen and not is_due
        }
        stale = [pod for pod in pods if pod.uid not in self._limited or self._limited[pod.uid][0] is not pod]
        cgroups = self._cgroups.of_pods() if stale else {}
        for pod in stale:
            if pod.uid in cgroups:
                with suppress(FileNotFoundError):  # The cgroup is being made, or its pod has just ended.
                    self._limited[pod.uid] = pod, self._limit(pod, cgroups[pod.uid])
        if problems := [f"pod {pod.name}: {problem}" for pod, problem in self._limited.values() if problem]:
            raise ValueError("; ".join(problems[:3]))

    def _limit(self, pod: Pod, cgroup: Path) -> str | None:
        """Limit a pod's Mid containers.

        A sidecar with ordinary resources is left alone, and then so is the pod as a whole.
        """
        ratio, problem = self._ratio(), None
        has_overhead = MEMORY in pod.requests  # A sandboxing runtime adds such an overhead.
        targets = [(cgroup, pod.containers)] if all(map(_is_mid, pod.containers)) and not has_overhead else []
        for container in filter(_is_mid, pod.containers):
            if own := self._cgroups.of_container(cgroup, container.id):
                targets.append((own, (container,)))
        for target, containers in targets:
            try:
                self._cgroups.limit(target, limits_of(containers, ratio))
            except FileNotFoundError:
                raise
            except (OSError, ValueError) as error:
                problem = str(error)
        return problem

    def _ratio(self) -> float:
        for machine in self._view.nodes.items.values():
            with suppress(ValueError):
                return read_annotation(machine.annotations, NORMALISATION, float, "1")
        return 1


def _is_mid(container: Container) -> bool:
    return MID_CPU in container.requests or MID_MEMORY in container.requests
