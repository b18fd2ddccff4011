"""Decides who sees the values of a template's variables, among which authors put passwords and keys."""

from nexus.access.rights import Caller, Role
from nexus.redaction import MASK
from nexus.templates.models import TemplateSpec


def spec_for(reader: Caller, algorithm: str, spec: TemplateSpec) -> TemplateSpec:
    environment = spec.runtime_environment
    if _sees_values(reader, algorithm) or not environment.environment_variables:
        return spec
    masked = [
        each | {"value": MASK} if each.get("value") else each for each in environment.environment_variables
    ]
    environment = environment.model_copy(update={"environment_variables": masked})
    return spec.model_copy(update={"runtime_environment": environment})


def _sees_values(reader: Caller, algorithm: str) -> bool:
    """Return whether the reader may see the values.

    A grant that is limited by queue alone is not enough, since the caller could submit any algorithm to its
    own queue.
    """
    return not reader.attempt and any(
        algorithm in grant.algorithms or not grant.is_limited for grant in reader.grants_as(Role.OPERATOR)
    )
