"""Turns a row's parameters and result into cells."""

import json
from decimal import Decimal
from typing import Any

import msgspec

from nexus.runner.data import files
from nexus.runner.data.results import json_of, text_of
from nexus.runs.text.result_cells import MAX_LEVELS, step_to

MAX_TEXT = 200

_JSON = "application/json"


def cells_of(
    scheduled_time: str | None,
    payload: bytes | None,
    result: bytes | None,
    content_type: str | None,
    *,
    is_exact: bool = False,
) -> dict[str, Any]:
    """Return numbers and texts, under the names of an export's columns. `is_exact` keeps every digit."""
    cells: dict[str, Any] = {"scheduledTime": scheduled_time} if scheduled_time else {}
    if payload and (parameters := _value_of(payload, _JSON, is_exact)):
        _add(cells, "parameters", parameters, MAX_LEVELS)
    if result:
        _add(cells, "result", _value_of(result, content_type or _JSON, is_exact), MAX_LEVELS)
    return cells


def _value_of(body: bytes, content_type: str, is_exact: bool) -> Any:
    try:
        if content_type == _JSON and not is_exact:
            return msgspec.json.decode(body)
    except (ValueError, RecursionError):  # The fast decoder takes no NaN, which Python's own writes.
        pass
    text = text_of(body, content_type)
    document = text and json_of(text, content_type)
    try:
        return json.loads(document, parse_float=Decimal if is_exact else float) if document else text
    except (ValueError, ArithmeticError):
        return text


def _add(cells: dict[str, Any], column: str, value: Any, levels: int) -> None:
    kind = type(value)
    if kind is float or kind is int or kind is Decimal:
        cells[column] = value
    elif kind is dict and isinstance(reference := value.get(files.KEY), str):
        _add(cells, column, reference.partition("/")[2], 0)
    elif kind is dict and levels and value:
        for name, each in value.items():
            _add(cells, f"{column}.{step_to(name)}", each, levels - 1)
    elif value is not None:
        text = value if kind is str else json.dumps(value, ensure_ascii=False, default=float)
        cells[column] = text[:MAX_TEXT].encode(errors="replace").decode() + "…" * (len(text) > MAX_TEXT)
