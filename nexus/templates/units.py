"""Parses Kubernetes quantities and Go durations."""

import re
from decimal import Decimal

_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"

_QUANTITY = re.compile(rf"\+?({_NUMBER}(?:[eE][+-]?[0-9]{{1,2}})?|{_NUMBER}(?=[a-zA-Z]))([a-zA-Z]*)")
_MULTIPLES = {
    "": Decimal(1),
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("num", start=-3)},
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("kMGTPE", start=1)},
    **{f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", start=1)},
}

_DURATION_PART = re.compile(rf"({_NUMBER})(ns|us|µs|ms|s|m|h)")
_DURATION = re.compile(rf"(?:{_DURATION_PART.pattern}){{1,8}}")
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_LARGEST_INT64 = 2**63 - 1


def parse_quantity(text: str) -> Decimal:
    match = _QUANTITY.fullmatch(text)
    # An exponent is itself a suffix, so `1e3Mi` has two suffixes and is invalid.
    if not match or match[2] not in _MULTIPLES or (match[2] and "e" in match[1].lower()):
        raise ValueError(f"{text[:64]!r} is not a quantity such as 2, 500m or 4Gi")
    value = Decimal(match[1]) * _MULTIPLES[match[2]]
    if value > _LARGEST_INT64:
        raise ValueError(f"{text!r} is larger than any Kubernetes quantity")
    return value


def is_in_bytes(resource: str) -> bool:
    return resource.endswith(("memory", "storage")) or resource.startswith("hugepages-")


def parse_duration(text: str) -> float:
    """Return a Go duration in seconds."""
    if not _DURATION.fullmatch(text):
        raise ValueError(f"{text[:64]!r} is not a duration such as 45s, 90m or 1h30m (there are no days)")
    seconds: float = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
    if not 0 < seconds <= _LARGEST_INT64 / 1e9:
        raise ValueError(f"{text[:64]!r} must be longer than zero and shorter than 292 years")
    return seconds
