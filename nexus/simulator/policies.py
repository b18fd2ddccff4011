"""What `--policy` names: the defaults, one scorer, or a file of production's own configuration."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nexus.errors import InvalidRequest
from nexus.placement import Demand
from nexus.placement.gpus import Typical
from nexus.placement.plugins import Policy
from nexus.plugins.checks import Checked
from nexus.plugins.loading import BadPolicy, load_policy
from nexus.simulator.documents import read_documents
from nexus.templates.fields import refusal
from nexus.templates.models import QUEUE_KIND, QueueSpec

DEFAULT = "default"


@dataclass(frozen=True)
class Candidate:
    name: str
    placement: object
    queues: Mapping[str, QueueSpec]
    is_file: bool = False

    def load(self, seed: int, workload: list[Typical]) -> Policy:
        """Load the policy afresh for each trial, since plugins may have state."""
        try:
            return load_policy(self.placement, _untimed, {"seed": seed, "workload": workload})
        except BadPolicy as bad:
            faults = (
                bad.faults
                if self.is_file
                else [
                    (field.partition(".name")[0].removeprefix("scorers[0]").lstrip("."), reason)
                    for field, reason in bad.faults
                ]
            )
            raise refusal(f"--policy {self.name}", faults) from None


def read_candidates(names: Iterable[str]) -> list[Candidate]:
    return [_candidate(name) for name in dict.fromkeys(names)]


def typical_of(demands: Iterable[Demand]) -> list[Typical]:
    counts = Counter(Typical.of(demand) for demand in demands)
    return [each._replace(pods=pods) for each, pods in counts.most_common()]


def _untimed(name: str, plugin: Any, timeout: float) -> Checked:
    """Wrap a plugin without a timeout, because a simulation must repeat exactly."""
    return Checked(name, plugin)


def _candidate(name: str) -> Candidate:
    if not name.lower().endswith((".yaml", ".yml", ".json")):
        return Candidate(name, {} if name == DEFAULT else {"scorers": [{"name": name}]}, {})
    documents = read_documents(Path(name))
    manifests = [each for each in documents if isinstance(each, dict) and "kind" in each]
    placements = [each for each in documents if not (isinstance(each, dict) and "kind" in each)]
    if len(placements) > 1:
        raise InvalidRequest(
            f"{name} has {len(placements)} placement documents. Give each a file of its own."
        )
    queues = dict(_queue(name, each) for each in manifests)
    return Candidate(name, placements[0] if placements else {}, queues, is_file=True)


def _queue(source: str, manifest: dict[str, Any]) -> tuple[str, QueueSpec]:
    # This module imports Kubernetes' models, which takes a second.
    from nexus.catalog.manifests import read_manifest

    if manifest["kind"] != QUEUE_KIND:
        raise refusal(source, [("kind", f"must be {QUEUE_KIND}. A placement document has no kind")])
    entry = read_manifest(manifest, source, "forbid")
    if not (entry.name and isinstance(entry.spec, QueueSpec)):
        raise InvalidRequest("\n".join(map(str, entry.problems)))
    return entry.name, entry.spec
