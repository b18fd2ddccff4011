"""Taints, tolerations and node affinity, with Kubernetes' rules for when they match."""

import re
from collections.abc import Mapping, Sequence
from typing import Self

from msgspec import Struct, field

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


class Taint(Struct, frozen=True):
    key: str
    effect: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.key}={self.value}" if self.value else self.key


class Toleration(Struct, frozen=True, omit_defaults=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in ("", taint.effect)
            and self.key in ("", taint.key)
            and (self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value))
        )


class Requirement(Struct, frozen=True, omit_defaults=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def is_met_by(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value and len(self.values) == 1:
                if _INTEGER.fullmatch(value) and _INTEGER.fullmatch(self.values[0]):
                    difference = int(value) - int(self.values[0])
                    return difference > 0 if self.operator == "Gt" else difference < 0
        return False


class Term(Struct, frozen=True, rename="camel", omit_defaults=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return (
            bool(self.match_expressions or self.match_fields)
            and all(each.is_met_by(labels) for each in self.match_expressions)
            and all(each.is_met_by({"metadata.name": name}) for each in self.match_fields)
        )


class Required(Struct, frozen=True, rename="camel"):
    node_selector_terms: tuple[Term, ...] = ()


class Preferred(Struct, frozen=True):
    weight: int
    preference: Term


class NodeAffinity(Struct, frozen=True, omit_defaults=True):
    required: Required | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: tuple[Preferred, ...] = field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )

    @classmethod
    def among(cls, key: str, values: Sequence[str]) -> Self:
        """An affinity for nodes whose label has one of the values, or for any node if there are none."""
        return cls(Required((Term((Requirement(key, "In", tuple(values)),)),)) if values else None)
