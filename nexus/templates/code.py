"""What a template becomes for a caller's own code, and what a Job needs to fetch code and requirements."""

import json
from collections.abc import Sequence
from pathlib import PurePath

from pydantic import ValidationError

from nexus.errors import InvalidRequest
from nexus.runner import bundle, variables
from nexus.templates.configuration import Configuration
from nexus.templates.fields import faults_of
from nexus.templates.models import MAX_REQUIREMENTS_BYTES, TemplateSpec

ANY_FUNCTION = "callers:function"  # Each run names its own.
VOLUME, FOLDER = "nexus-files", "/var/nexus"


def with_callers_code(algorithm: str, template: TemplateSpec, requirements: Sequence[str]) -> TemplateSpec:
    """The code itself is no part of the spec, so that a pool stays warm through an edit."""
    if "code" not in template.dispatch.allowed_overrides:
        raise InvalidRequest(
            f"Template {algorithm} does not run your own code: it does not list `code` in "
            "`spec.dispatch.allowedOverrides`."
        )
    document = template.as_manifest()
    document.pop("args", None)
    own = template.dispatch.code.requirements if template.dispatch.code else []
    document["dispatch"] |= {"function": ANY_FUNCTION, "code": {"requirements": [*own, *requirements]}}
    document["dispatch"].pop("parameterSchema", None)
    if are_too_long([*own, *requirements]):
        raise InvalidRequest(f"`requirements` may have {MAX_REQUIREMENTS_BYTES:,} characters in all.")
    try:
        return TemplateSpec.model_validate(document)
    except ValidationError as error:
        raise InvalidRequest(f"`requirements`: {faults_of(error, '')[0][1]}.") from None


def are_too_long(requirements: list[str]) -> bool:
    return len(json.dumps(requirements)) > MAX_REQUIREMENTS_BYTES


def has_only_callers_code(spec: TemplateSpec) -> bool:
    """Without a caller's code, such a template would start an interpreter that has nothing to do."""
    is_bare = len(spec.command_words) == 1 and not (spec.args or spec.dispatch.function)
    return is_bare and "code" in spec.dispatch.allowed_overrides


def is_fetched_by_job(spec: TemplateSpec) -> bool:
    return spec.dispatch.code is not None and not spec.dispatch.function


def command_of(spec: TemplateSpec) -> list[str]:
    words = spec.command_words
    if not is_fetched_by_job(spec):
        return words
    python = words[0] if PurePath(words[0]).name.startswith("python") else "python3"
    return [python, "-c", bundle.BOOTSTRAP, "code.job", *words]


def needs_volume(spec: TemplateSpec) -> bool:
    return bool(spec.dispatch.function or spec.dispatch.code)


def variables_of(configuration: Configuration, code: str | None) -> dict[str, object]:
    """Kubernetes would expand `$(NAME)` in a value, so JSON has its dollar signs as escapes."""
    if not needs_volume(spec := configuration.spec):
        return {}
    as_json = {
        variables.REQUIREMENTS: configuration.requirements and json.dumps(configuration.requirements),
        variables.CODE: is_fetched_by_job(spec) and code,
    }
    return {
        variables.CACHE_FOLDER: f"{FOLDER}/cache",
        variables.SCRATCH_FOLDER: f"{FOLDER}/scratch",
        variables.SHIPS_CODE: 1 if configuration.ships_code else None,
        **{name: text.replace("$", "\\u0024") for name, text in as_json.items() if text},
        bundle.VARIABLE: bundle.packed(),
    }
