"""Checks the parts of a manifest that are copied into a Job against Kubernetes' own models."""

from collections.abc import Iterator
from typing import Literal

from kubernetes.client.models.v1_affinity import V1Affinity
from kubernetes.client.models.v1_env_from_source import V1EnvFromSource
from kubernetes.client.models.v1_env_var import V1EnvVar
from kubernetes.client.models.v1_toleration import V1Toleration
from kubernetes.client.models.v1_volume_mount import V1VolumeMount
from pydantic import BaseModel, ValidationError

from nexus.kube.cluster import Object
from nexus.templates.fields import Fault, faults_of
from nexus.templates.models import TemplateSpec, WorkgroupSpec

UnknownFields = Literal["forbid", "ignore"]


def fragment_faults(spec: TemplateSpec | WorkgroupSpec, unknown_fields: UnknownFields) -> Iterator[Fault]:
    for path, model, fragment in _fragments(spec):
        try:
            model.model_validate(fragment, by_name=False, extra=unknown_fields)
        except ValidationError as error:
            yield from faults_of(error, path)


def _fragments(spec: TemplateSpec | WorkgroupSpec) -> Iterator[tuple[str, type[BaseModel], Object]]:
    if isinstance(spec, WorkgroupSpec):
        yield "affinity", V1Affinity, spec.affinity or {}
        for index, toleration in enumerate(spec.tolerations):
            yield f"tolerations[{index}]", V1Toleration, toleration
        return
    environment = spec.runtime_environment
    for index, variable in enumerate(environment.environment_variables):
        yield f"runtimeEnvironment.environmentVariables[{index}]", V1EnvVar, variable
    for index, source in enumerate(environment.mapped_environment_variables):
        yield f"runtimeEnvironment.mappedEnvironmentVariables[{index}]", V1EnvFromSource, source
    for path, mount in environment.mounts_by_path().items():
        yield f"runtimeEnvironment.{path}", V1VolumeMount, mount
