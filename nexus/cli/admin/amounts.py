"""Formats resources for a table's cell."""

from collections.abc import Mapping

from nexus.templates.units import is_in_bytes, parse_quantity


def usage(used: Mapping[str, str], available: Mapping[str, str]) -> str:
    """Format amounts as in `cpu 12/200, memory 1.5Gi`."""
    names = sorted(used.keys() | available.keys(), key=lambda name: ("/" in name, name))
    cells = (
        f"{name} {rounded(name, used.get(name, '0'))}"
        + (f"/{rounded(name, available[name])}" if name in available else "")
        for name in names
    )
    return ", ".join(cells) or "-"


def rounded(name: str, quantity: str) -> str:
    amount = parse_quantity(quantity)
    power = min(4, max(0, int(amount).bit_length() - 1) // 10) if is_in_bytes(name) else 0
    return (
        f"{amount / 1024**power:.{1 if power else 3}f}".rstrip("0").rstrip(".")
        + ("", "Ki", "Mi", "Gi", "Ti")[power]
    )
