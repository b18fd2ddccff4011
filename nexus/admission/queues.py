"""A queue's limits, and how much of them is in use."""

from collections import Counter

from msgspec import Struct, field

from nexus.placement.amounts import (
    CPU,
    MEMORY,
    PODS,
    STORAGE,
    Amounts,
    amounts_of,
    for_replicas,
    in_words,
    with_all_pods,
)
from nexus.placement.facts import requests_of
from nexus.templates.configuration import Configuration
from nexus.templates.models import QueueSpec, TemplateSpec
from nexus.templates.tiers import requests_in_effect, resources_of

# A process can use these without asking for them, unlike a GPU.
_USABLE_UNASKED = (CPU, MEMORY, STORAGE)


class QueueLoad(Struct):
    name: str
    weight: float = 1
    limits: Amounts = {}  # The quota, and `maxRunning` as one on pods.
    is_paused: bool = False
    is_retired: bool = False
    used: Counter[str] = field(default_factory=Counter)
    # The depth and the requests of each of its runs that has unfinished children.
    lenders: list[tuple[int, Amounts]] = []
    guaranteed: Amounts = {}

    def short_of(self, requests: Amounts, depth: int) -> dict[str, int]:
        """By how much a run would exceed each limit. It may borrow from parents of a lesser depth."""
        return {
            name: excess - lent
            for name, limit in self.limits.items()
            if requests.get(name)
            and (excess := self.used[name] + requests[name] - limit) > 0
            and excess > (lent := sum(held.get(name, 0) for lender, held in self.lenders if lender < depth))
        }

    def above_guarantee(self, used: Amounts, requests: Amounts) -> list[int]:
        """By how much `used` exceeds the guarantee, for each guaranteed resource that is among `requests`."""
        counted = with_all_pods(used)
        return [
            counted.get(name, 0) - amount for name, amount in self.guaranteed.items() if requests.get(name)
        ]

    def is_guaranteed(self, requests: Amounts) -> bool:
        """Whether the queue would stay within its guarantee if it started a run with these requests."""
        return bool(self.guaranteed) and (
            max(self.above_guarantee(self.used + Counter(requests), requests), default=1) <= 0
        )

    def lends_to(self, depth: int) -> bool:
        return any(lender < depth for lender, _ in self.lenders)


def limits_of(spec: QueueSpec) -> Amounts:
    return ({} if spec.max_running is None else {PODS: spec.max_running}) | amounts_of(spec.quota)


def beyond_quota(queue: str, limits: Amounts, requests: Amounts) -> str | None:
    """Why the run could not start even if it had the queue to itself."""
    for name, limit in limits.items():
        if (asked := requests.get(name, 0)) > limit:
            if name == PODS:
                return f"queue {queue} has a maxRunning of 0"
            wanted, allowed = in_words(name, asked), in_words(name, limit)
            exactly = f" ({asked:,} against {limit:,})" if wanted == allowed else ""
            return f"it asks for {wanted}, and the whole quota of queue {queue} is {allowed}{exactly}"
    return None


def never_within_quota(queue: str, limits: Amounts, configuration: Configuration) -> str | None:
    """Why the run exceeds the whole quota, both in its tier and as a fallback. None if either fits."""
    dispatch = configuration.spec.dispatch

    def why_not(*, has_fallen_back: bool) -> str | None:
        of_pod = requests_of(configuration, has_fallen_back=has_fallen_back)
        return beyond_quota(queue, limits, for_replicas(of_pod, dispatch.replicas))

    why = why_not(has_fallen_back=False)
    return why_not(has_fallen_back=True) and why if why and dispatch.fallback else why


def escapes_quota(queue: str, limits: Amounts, spec: TemplateSpec, template: TemplateSpec) -> str | None:
    """Why the quota could not count what a run uses. `spec` is the `template` with the run's overrides."""
    if not (under_quota := [name for name in _USABLE_UNASKED if name in limits]):
        return None
    # As after a fallback, a run on reclaimed capacity has its amounts under their ordinary names.
    requests, of_template = (
        amounts_of(requests_in_effect(each, has_fallen_back=True)) for each in (spec, template)
    )
    bounds = amounts_of(resources_of(spec, has_fallen_back=True)["limits"])
    for name in under_quota:
        # A request that only the caller has stated could be any small amount, unless a limit goes with it.
        if not (requests.get(name) and (of_template.get(name) or bounds.get(name))):
            lack = "requests none" if not requests.get(name) else "has no limit on it"
            return (
                f"queue {queue} has a quota of {name}, and the run {lack}. "
                f"Set `computeResources.limits.{name}` and a request above 0 in its template"
            )
    return None
