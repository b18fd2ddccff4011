"""All that a run needs from the catalog, frozen when it is submitted and stored once per content."""

import hashlib
import math
from functools import cached_property
from typing import Any, Self

import msgspec

from nexus.templates.fields import KubernetesObject, Model
from nexus.templates.models import TemplateSpec, WorkgroupSpec
from nexus.templates.needs import CLAIM, Needs, kind_and_name, needs_of, needs_on_shard, references_in
from nexus.templates.pods.merging import merged
from nexus.templates.schemas import ParameterSchema
from nexus.templates.tiers import requests_in_effect
from nexus.templates.units import parse_quantity

SIZES_PER_DOUBLING = 8
RUNNER_SHAPE_PREFIX = "runner-"
DEFAULT_GRACE_SECONDS = 30  # This is Kubernetes' own default.


class Configuration(Model):
    algorithm: str
    spec: TemplateSpec  # The overrides are already applied to this spec.
    overrides: dict[str, Any] | None = None
    workgroup: WorkgroupSpec | None = None
    folder: str | None = None  # This is the folder of the template's file, where a local process starts.
    namespace: str | None = None  # This is the queue's own namespace, if it has one.
    is_runner: bool = False  # This is the configuration of a pool's runners, and not of its runs.
    # This is set, if only to an empty list, if each run brings its caller's code. The spec has them too.
    callers_requirements: list[str] | None = None

    @classmethod
    def from_document(cls, document: str) -> Self:
        return cls.model_validate_json(document)

    @cached_property
    def document(self) -> str:
        return msgspec.json.encode(self.as_manifest(), order="sorted").decode()

    @cached_property
    def id(self) -> str:
        return hashlib.blake2b(self.document.encode(), digest_size=16).hexdigest()

    @cached_property
    def is_pooled(self) -> bool:
        """Return whether a runner executes the run, which therefore gets no Job of its own."""
        return self.spec.dispatch.pool is not None and not self.is_runner

    @cached_property
    def ships_code(self) -> bool:
        code = self.spec.dispatch.code
        return self.callers_requirements is not None or bool(code and code.path)

    @property
    def requirements(self) -> list[str]:
        return self.spec.dispatch.code.requirements if self.spec.dispatch.code else []

    @cached_property
    def shards(self) -> tuple[str, ...]:
        """Return the shards on which the run may run. Empty means any shard."""
        return self.workgroup.shards if self.workgroup else ()

    @cached_property
    def parameter_schema(self) -> ParameterSchema | None:
        schema = self.spec.dispatch.parameter_schema
        return None if schema is None else ParameterSchema(schema)

    @cached_property
    def pod_template(self) -> KubernetesObject:
        """Return all that the template and the workgroup add to the pod. The workgroup has the last word."""
        own, workgroup = self.spec.dispatch.pod_template or {}, self.workgroup
        if workgroup is None:
            return own
        fields = {"affinity": workgroup.affinity, "tolerations": workgroup.tolerations}
        constraints = {"spec": {name: value for name, value in fields.items() if value}}
        whole: KubernetesObject = merged(merged(own, constraints), workgroup.pod_template or {})
        return whole

    @property
    def grace_seconds(self) -> int:
        """Return how long the algorithm has between SIGTERM and SIGKILL."""
        pod = self.pod_template.get("spec", {})
        return int(pod.get("terminationGracePeriodSeconds", DEFAULT_GRACE_SECONDS))

    @cached_property
    def volume_claims(self) -> list[str]:
        """Return the names of the PersistentVolumeClaims that are mounted."""
        named = (kind_and_name(item) for item, _ in references_in(self.pod_template))
        mounted = self.spec.runtime_environment.storage_mounts.keys() - {"emptyDir"}
        return sorted(mounted | {name for kind, name in named if kind == CLAIM})

    @cached_property
    def originals(self) -> Needs:
        """Return the Secrets and ConfigMaps that the run needs, as they are named beside the templates."""
        return needs_of(self.spec.as_manifest(), self.workgroup.as_manifest() if self.workgroup else {})

    @cached_property
    def needs(self) -> Needs:
        """Return what a shard must have before the run can start there."""
        return needs_on_shard(self.originals, self.namespace)

    @cached_property
    def needs_id(self) -> str:
        """Return an id that is equal for equal needs, and empty for no needs."""
        return (
            hashlib.blake2b(msgspec.json.encode(self.needs), digest_size=8).hexdigest() if self.needs else ""
        )

    @cached_property
    def shape(self) -> str:
        """Return a key that is equal for runs that ask the same of a node.

        Amounts that a request has overridden count only roughly, so that a sweep over sizes makes only a few
        lanes.
        """
        is_rough = "computeResources" in (self.overrides or ())
        requests = requests_in_effect(self.spec)
        demand: list[object] = [
            {
                name: rough_size(amount) if is_rough else amount
                for name, text in requests.items()
                for amount in [int(parse_quantity(text) * 1000)]
            },
            self.workgroup and [self.workgroup.tolerations, self.workgroup.affinity],
            *["fallback"] * self.spec.dispatch.fallback,
            *self.volume_claims,
        ]
        if self.spec.dispatch.pod_template or (self.workgroup and self.workgroup.pod_template):
            demand.append(self.pod_template)
        if self.namespace:  # A namespace has a quota and policies of its own.
            demand.append({"namespace": self.namespace})
        if self.spec.dispatch.replicas:
            demand.append({"replicas": self.spec.dispatch.replicas})
        digest = hashlib.blake2b(msgspec.json.encode(demand, order="sorted"), digest_size=6).hexdigest()
        return RUNNER_SHAPE_PREFIX * self.is_runner + digest


def rough_size(amount: int) -> int:
    return round(math.log2(amount + 1) * SIZES_PER_DOUBLING)
