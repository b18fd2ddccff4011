"""All that a run needs from the catalog, frozen when it is submitted and stored once per content."""

import hashlib
import math
from functools import cached_property
from typing import Any, Self

import msgspec

from nexus.templates.fields import Model
from nexus.templates.models import TemplateSpec, WorkgroupSpec
from nexus.templates.needs import Needs, needs_of
from nexus.templates.schemas import ParameterSchema
from nexus.templates.tiers import requests_in_effect
from nexus.templates.units import parse_quantity

SIZES_PER_DOUBLING = 8
RUNNER_SHAPE_PREFIX = "runner-"


class Configuration(Model):
    algorithm: str
    spec: TemplateSpec  # The overrides are already applied to this spec.
    overrides: dict[str, Any] | None = None
    workgroup: WorkgroupSpec | None = None
    folder: str | None = None  # This is the folder of the template's file, where a local process starts.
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
    def needs(self) -> Needs:
        return needs_of(self.spec.as_manifest())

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
        demand = [
            {
                name: rough_size(amount) if is_rough else amount
                for name, text in requests.items()
                for amount in [int(parse_quantity(text) * 1000)]
            },
            self.workgroup and [self.workgroup.tolerations, self.workgroup.affinity],
            *["fallback"] * self.spec.dispatch.fallback,
            *sorted(self.spec.runtime_environment.claims),
        ]
        digest = hashlib.blake2b(msgspec.json.encode(demand, order="sorted"), digest_size=6).hexdigest()
        return RUNNER_SHAPE_PREFIX * self.is_runner + digest


def rough_size(amount: int) -> int:
    return round(math.log2(amount + 1) * SIZES_PER_DOUBLING)
