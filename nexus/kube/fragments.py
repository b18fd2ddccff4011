"""Checks the parts of a manifest that are copied into a Job against Kubernetes' own models."""

from collections.abc import Iterator
from typing import Literal

from kubernetes.client.models.v1_affinity import V1Affinity
from kubernetes.client.models.v1_env_from_source import V1EnvFromSource
from kubernetes.client.models.v1_env_var import V1EnvVar
from kubernetes.client.models.v1_pod_template_spec import V1PodTemplateSpec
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
    is_template = isinstance(spec, TemplateSpec)
    pod_template = spec.dispatch.pod_template if isinstance(spec, TemplateSpec) else spec.pod_template
    try:
        # A cluster's CRD keeps whatever a `podTemplate` holds, so only we can catch a mistyped field.
        V1PodTemplateSpec.model_validate(
            _as_model_reads(pod_template or {}, "podTemplate"), by_name=False, extra="forbid"
        )
    except ValidationError as error:
        yield from faults_of(error, "dispatch." * is_template + "podTemplate")


def _as_model_reads(value: object, field: str = "") -> object:
    """The model wants a list of containers in every pod, and takes a quantity only as text."""
    if isinstance(value, list):
        return [_as_model_reads(each) for each in value]
    if not isinstance(value, dict):
        return str(value) if field in ("sizeLimit", "divisor") else value
    if field in ("limits", "requests"):
        return {name: str(amount) for name, amount in value.items()}
    fields = {name: _as_model_reads(inner, name) for name, inner in value.items()}
    if field == "podTemplate" and isinstance(pod := fields.get("spec"), dict):
        fields["spec"] = {"containers": [], **pod}
    return fields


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
