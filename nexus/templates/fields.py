"""The kinds of field that manifests and overrides are made of, and how their faults are worded."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from nexus.errors import InvalidRequest
from nexus.templates.units import parse_duration, parse_quantity

MAX_INT32 = 2**31 - 1
MAX_PRIORITY = 1_000_000
MAX_FAULTS_SHOWN = 10


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", frozen=True, strict=True)

    def as_manifest(self) -> dict[str, Any]:
        """Return the fields in the manifest's spelling.

        Nulls are left out, since one null fails a v1 client's whole call.
        """
        return self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)


def matching(pattern: str, description: str) -> AfterValidator:
    compiled = re.compile(pattern)

    def check(text: str) -> str:
        if not compiled.fullmatch(text):
            raise ValueError(f"{text[:64]!r} is not {description}")
        return text

    return AfterValidator(check)


def _parsing(parse: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


def _number_as_text(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


_LABEL = "[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"

Name = Annotated[
    str,
    matching(rf"(?=.{{1,253}}\Z){_LABEL}(?:\.{_LABEL})*", "a name of lower-case letters, digits, - and ."),
]
NamespaceName = Annotated[
    str, matching(rf"(?=.{{1,63}}\Z){_LABEL}", "a namespace: up to 63 lower-case letters, digits and -")
]
ShardName = Annotated[str, matching(r"[\w-]{1,63}", "a shard's name: letters, digits, - and _")]
ImagePart = Annotated[str, matching(r"[!-~]{1,255}", "part of an image's name")]
VersionTag = Annotated[str, matching(r"(?a)\w[\w.-]{0,127}(?:@[a-z0-9]+:[0-9a-f]{32,128})?", "an image tag")]
NumberText = Annotated[str, BeforeValidator(_number_as_text)]
Quantity = Annotated[NumberText, _parsing(parse_quantity)]
Duration = Annotated[str, _parsing(parse_duration)]
Seconds = Annotated[int, Field(gt=0, le=MAX_INT32)]
Priority = Annotated[int, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)]
Count = Annotated[int, Field(ge=0, le=MAX_INT32)]

# Such an object is copied into the Job as it stands. The catalog checks it against Kubernetes' own models.
KubernetesObject = dict[str, Any]

Fault = tuple[str, str]  # A fault is a field's path, and what is wrong with the field.


def faults_of(error: ValidationError, root: str) -> list[Fault]:
    faults = []
    for fault in error.errors(include_url=False):
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
        reason = fault["msg"].removeprefix("Value error, ")
        match fault["type"]:
            case "missing" | "missing_argument":
                reason = "is required"
            case "extra_forbidden" | "unexpected_keyword_argument":
                reason = "is not a known field"
            case "model_type" | "dict_type":
                reason = "must be a mapping"
            case "string_type" if fault["loc"] == ("value",):
                # This is a variable's value, which may be a password.
                reason = "must be text: put it in quotes"
            case "string_type" if isinstance(fault["input"], bool | int | float):
                reason = f"must be text, but reads as {fault['input']!r}: put it in quotes"
        faults.append(((root + "".join(steps)).lstrip("."), reason))
    return faults


def refusal(source: str, faults: Iterable[Fault]) -> InvalidRequest:
    lines = [": ".join(filter(None, (source, *fault))) for fault in faults]
    return InvalidRequest("\n".join(lines[:MAX_FAULTS_SHOWN]))
