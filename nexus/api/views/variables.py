"""Decides who sees the values of a template's variables, among which authors put passwords and keys."""

from typing import Any

from nexus.access.rights import Caller, Role
from nexus.redaction import MASK
from nexus.templates.configuration import Configuration
from nexus.templates.models import TemplateSpec


def spec_for(reader: Caller, algorithm: str, spec: TemplateSpec) -> TemplateSpec:
    """A reader who is limited to some queues is also not told which others may run the template."""
    document = spec.as_manifest()
    if queues := document.get("dispatch", {}).get("queues"):
        if own := [queue for queue in queues if reader.holds(Role.VIEWER, algorithm, queue)]:
            document["dispatch"]["queues"] = own
        else:
            del document["dispatch"]["queues"]
    return TemplateSpec.model_validate(document if _sees_values(reader, algorithm) else _masked(document))


def configuration_for(reader: Caller, configuration: Configuration) -> Configuration:
    document = configuration.as_manifest()
    if not _sees_values(reader, configuration.algorithm):
        document = _masked(document)
    return Configuration.model_validate(document)


def _masked(value: Any, field: str = "") -> Any:
    if isinstance(value, list):
        return [_masked(each, field) for each in value]
    if not isinstance(value, dict) or field == "parameterSchema":
        return value
    if field in ("environmentVariables", "env", "httpHeaders"):
        return value | {"value": MASK} if value.get("value") else value
    return {name: _masked(inner, name) for name, inner in value.items()}


def _sees_values(reader: Caller, algorithm: str) -> bool:
    """Return whether the reader may see the values.

    A grant that is limited by queue alone is not enough, since the caller could submit any algorithm to its
    own queue.
    """
    return not reader.attempt and any(
        algorithm in grant.algorithms or not grant.is_limited for grant in reader.grants_as(Role.OPERATOR)
    )
