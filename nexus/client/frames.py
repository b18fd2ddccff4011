"""Makes a pandas DataFrame of a sweep."""

import importlib
import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from nexus.client.errors import RunFailed
from nexus.errors import NexusError
from nexus.runner.data import files

_OWN = ("stage", "error", "id")


def require_pandas() -> Any:
    try:
        return importlib.import_module("pandas")
    except ImportError:
        raise NexusError("`to_pandas` needs pandas. Install it with `pip install pandas`.") from None


def data_frame(
    export: Iterable[bytes], values: Mapping[str, object], stored_file: Callable[[str, str, str], object]
) -> Any:
    """Return a row for each line of the export.

    The results are taken from `values`, because an export has no NaN, no bytes and no large results.
    """
    parameters, results, own = [], [], []
    for line in export:
        record = files.loads(line.decode(), partial(stored_file, json.loads(line)["id"]))
        value = values.get(record["id"])
        parameters.append(record["parameters"] or {})
        is_absent = value is None or isinstance(value, RunFailed)
        results.append({} if is_absent else value if isinstance(value, dict) else {"result": value})
        own.append({name: record.get(name) for name in _OWN})
    taken, columns = set(_OWN), dict[str, list[object]]()
    for prefix, rows in (("parameters", parameters), ("result", results)):
        for name in {name: None for row in rows for name in row}:
            title = name
            while title in taken:
                title = f"{prefix}.{title}"
            taken.add(title)
            columns[title] = [row.get(name) for row in rows]
    return require_pandas().DataFrame(columns | {name: [row[name] for row in own] for name in _OWN})
