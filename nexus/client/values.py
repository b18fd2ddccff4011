"""Converts Python values to JSON.

Each keeps its meaning or is refused by name, so that none changes silently.

NumPy and pandas are never imported here, because their values can exist only if the caller has imported them.
"""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextvars import ContextVar
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Raw

from nexus.client.errors import Refused
from nexus.runner.data.files import File, is_file

_reference_to: ContextVar[Callable[[File], object] | None] = ContextVar("reference_to")


class _Unsendable(Exception):
    """A value that cannot be sent.

    The path grows as the error leaves each container, so that valid values cost no text.
    """

    path = ""


def plain(value: object, name: str, reference_to: Callable[[File], object] | None = None) -> Any:
    """Return `value` in types that msgspec encodes faithfully. `name` is what a refusal calls it."""
    outer = _reference_to.set(reference_to)
    try:
        return _plain(value)
    except _Unsendable as error:
        raise Refused(f"`{name}{error.path}` {error}.") from None
    except RecursionError:
        raise Refused(f"`{name}` contains itself, or is nested too deeply.") from None
    finally:
        _reference_to.reset(outer)


def rows_of(inputs: Iterable[object]) -> Iterable[object]:
    """Return the rows of the inputs.

    Iterating over a DataFrame would give the names of its columns instead.
    """
    pandas = sys.modules.get("pandas")
    try:
        if not (pandas and isinstance(inputs, pandas.DataFrame)):
            return inputs
        return _records(inputs.astype(object).where(inputs.notna(), None))  # NaN marks a missing cell.
    except _Unsendable as error:
        raise Refused(f"`inputs` {error}.") from None


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, Raw):
        return value
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _refuse_number(value)
    if isinstance(value, Mapping):
        return _object(value.items())
    if isinstance(value, bytes | bytearray | memoryview):
        raise _Unsendable("is bytes, which JSON does not have. Decode them, or send them as a File")
    if names := _field_names(value):
        return _object((name, getattr(value, attribute)) for attribute, name in names.items())
    if isinstance(value, Sequence):
        return _array(value)
    # A set's order differs between processes, and a repeated request must be identical.
    if isinstance(value, Set):
        return sorted(_array(value), key=lambda each: (str(type(each)), _sortable(each)))
    return _from_pandas(value) if _is_of(value, "pandas") else _scalar(value)


def _scalar(value: Any) -> Any:
    if _is_of(value, "numpy"):
        return _from_numpy(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, Decimal):
        return Raw(str(value).encode()) if value.is_finite() else _refuse_number(value)
    if type(value) in (datetime, date, time, timedelta, UUID):
        return msgspec.to_builtins(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if is_file(value):
        return _file(value)
    if isinstance(value, os.PathLike):
        return _plain(os.fspath(value))
    if hasattr(value, "tolist"):  # A tensor is such a value.
        return _plain(value.tolist())
    raise _Unsendable(f"is of the type {type(value).__name__}, which JSON does not have")


def _file(file: File) -> object:
    if not (reference_to := _reference_to.get()):
        raise _Unsendable("is a File, which only parameters and results can hold")
    try:
        return reference_to(file)
    except (OSError, ValueError) as error:
        raise _Unsendable(f"cannot be sent: {error}") from None


def _from_numpy(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    if not isinstance(value, numpy.ndarray | numpy.generic):
        raise _Unsendable(f"is of the type {type(value).__name__}, which JSON does not have")
    kind = value.dtype.kind
    if kind in "biu" or (kind == "f" and value.itemsize <= 8 and numpy.isfinite(value).all()):
        return value.tolist()
    # For times `tolist` may give integers, and for records it drops the fields' names.
    if isinstance(value, numpy.ndarray) and (kind in "mM" or value.dtype.names):
        return _array(value) if value.ndim else _plain(value[()])
    if value.dtype.names:
        return _object((name, value[name]) for name in value.dtype.names)
    if kind in "mM":
        return None if numpy.isnat(value) else _duration(value) if kind == "m" else _moment(value)
    if isinstance(value, numpy.longdouble | numpy.clongdouble):  # Python has no number of that precision.
        return _plain(Decimal(str(value)) if kind == "f" else complex(value))
    return _plain(value.tolist())


def _from_pandas(value: Any) -> Any:
    pandas = sys.modules["pandas"]
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.DataFrame):
        return _array(_records(value))
    if isinstance(value, pandas.Series):
        return _array(value) if _is_numbering(value.index) else _object(value.items())
    if isinstance(value, pandas.Timedelta):
        return _duration(value.to_timedelta64())
    return _scalar(value)


def _records(frame: Any) -> list[dict[object, object]]:
    if not _is_numbering(frame.index):
        raise _Unsendable(
            "is a DataFrame with an index, which its rows would lose. "
            "Make that a column with reset_index(), or drop it with reset_index(drop=True)"
        )
    if not frame.columns.is_unique:
        raise _Unsendable("is a DataFrame in which two columns have the same name")
    return [dict(zip(frame.columns, row, strict=True)) for row in frame.itertuples(index=False, name=None)]


def _is_numbering(index: Any) -> bool:
    """Return whether a pandas index only counts the rows from 0."""
    return index.name is None and index.dtype.kind == "i" and list(index) == list(range(len(index)))


def _moment(value: Any) -> str:
    text = str(value)
    if "T" in text and text.count(":") < 2:  # RFC 3339 demands the seconds.
        text = str(value.astype("datetime64[s]"))
    return text.rstrip("0").rstrip(".") if "." in text else text


def _duration(value: Any) -> Any:
    has_length = sys.modules["numpy"].datetime_data(value.dtype)[0] not in ("Y", "M", "generic")
    if not has_length or (rounded := value.astype("timedelta64[us]")) != value:
        raise _Unsendable("is a duration that is not a whole number of microseconds. Send it as a number")
    return msgspec.to_builtins(rounded.item())


def _object(members: Iterable[tuple[object, object]]) -> dict[str, Any]:
    found = {}
    for key, value in members:
        if (name := _key(key)) in found:
            raise _Unsendable(f"has the key {name!r} twice")
        try:
            found[name] = _plain(value)
        except _Unsendable as error:
            error.path = f".{name}{error.path}"
            raise
    return found


def _key(key: object) -> str:
    if type(name := _plain(key)) not in (str, int, float):
        raise _Unsendable(f"has the key {key!r}, and a key in JSON is text")
    return str(name)


def _array(values: Iterable[object]) -> list[Any]:
    found: list[Any] = []
    try:
        for value in values:
            found.append(_plain(value))
    except _Unsendable as error:
        error.path = f"[{len(found)}]{error.path}"
        raise
    return found


def _text(value: str) -> str:
    try:
        return value if type(value) is str and value.isascii() else value.encode().decode()
    except UnicodeEncodeError:
        raise _Unsendable("is text that is not valid Unicode") from None


def _field_names(value: Any) -> dict[str, str]:
    """Return the JSON name of each attribute, for a record of any kind."""
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        return {field.name: field.encode_name for field in msgspec.structs.fields(value)}
    if dataclasses.is_dataclass(kind):
        return {field.name: field.name for field in dataclasses.fields(kind)}
    if isinstance(value, tuple):
        return {name: name for name in getattr(kind, "_fields", ())}
    return {field.name: field.name for field in getattr(kind, "__attrs_attrs__", ())}


def _sortable(value: object) -> Any:
    return value if isinstance(value, str | int | float) else msgspec.json.encode(value)


def _is_of(value: object, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def _refuse_number(value: object) -> None:
    raise _Unsendable(f"is {value}, which JSON does not have. Send None or text in its place")
