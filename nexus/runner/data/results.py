"""Turns a function's value into the bytes of a result, and any result's bytes back into a value."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..variables import SCRATCH_FOLDER
from . import files

JSON_TYPE = "application/json"
# Bytes with this type come back as bytes, even if they could be read as text.
BYTES_TYPE = "application/octet-stream; type=bytes"

_CHARSET = re.compile(r'charset="?(utf-?\d+[bel-]*|(?:iso-8859-|windows-|cp|latin-?)\d+)', re.IGNORECASE)
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_JSON_LINES = re.compile(r"[^;]*(jsonl|ndjson|json-lines)", re.IGNORECASE)
# This decoder only checks, and keeps no values.
_CHECKER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)


def as_json(value: object, reference_to: Callable[[Any], object] | None = None) -> str:
    """Raise `TypeError` or `ValueError` for a value that would lose its meaning in JSON."""
    encoder = json.JSONEncoder(separators=(",", ":"), default=partial(_in_json_types, reference_to))
    try:
        return encoder.encode(value)
    except TypeError as error:
        if not str(error).startswith("keys must be"):
            raise
    return encoder.encode(_with_plain_keys(value))


def value_of(
    body: bytes, content_type: str, make_file: Callable[[str, str], object] = files.reference
) -> Any:
    """Decode a result: JSON as its value, other text as a string, and anything else as bytes."""
    if content_type == BYTES_TYPE or (text := text_of(body, content_type)) is None:
        return body
    document = json_of(text, content_type)
    try:
        return text if document is None else files.loads(document, make_file)
    except ValueError:
        return text


def text_of(body: bytes, content_type: str) -> str | None:
    """Decode the body, or return None if it is not text. A byte order mark overrides the declared charset."""
    declared = match[1] if (match := _CHARSET.search(content_type)) else "utf-8"
    try:
        return body.decode(json.detect_encoding(body) if body.startswith(_MARKS) else declared)
    except (UnicodeError, LookupError):
        return None


def json_of(text: str, content_type: str) -> str | None:
    """Return the text as one document of Python's JSON, in which JSON Lines are a list.

    Return None if it is plain text.
    """
    if content_type.startswith("text/") and "json" not in content_type.partition(";")[0]:
        return None
    is_declared = bool(_JSON_LINES.match(content_type))
    if not is_declared and _is_json(text):
        return text
    lines = list(filter(None, map(str.strip, text.split("\n"))))
    is_lines = is_declared or (lines and all(line.startswith("{") for line in lines))
    return f"[{','.join(lines)}]" if is_lines and all(map(_is_json, lines)) else None


def _is_json(text: str) -> bool:
    try:
        _CHECKER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _in_json_types(reference_to: Callable[[Any], object] | None, value: Any) -> object:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if files.is_file(value):
        if reference_to is None:
            raise TypeError("it holds a File, which only a result can carry")
        return reference_to(value)
    if package == "pandas" and kind.__name__ in ("DataFrame", "Series", "NAType", "NaTType"):
        return _from_pandas(value)
    if package == "torch" and hasattr(value, "tolist"):
        return value.tolist()
    if kind.__name__ == "Inputs" and isinstance(value, Sequence):
        return list(value)
    # For NumPy's times `tolist` may give integers, and for its records it drops the fields' names.
    if package == "numpy" and getattr(getattr(value, "dtype", None), "kind", "V") in "biufU":
        return value.tolist()
    if hasattr(kind, "__dataclass_fields__"):
        import dataclasses

        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        # A path into the runner's own folder would mean nothing to whoever reads the result.
        is_ours = os.fspath(value).startswith(f"{os.environ.get(SCRATCH_FOLDER)}/") and os.path.isfile(value)
        return reference_to(files.File(value)) if is_ours and reference_to else os.fspath(value)
    raise TypeError(f"it holds a {kind.__name__}, which JSON does not have")


def _from_pandas(value: Any) -> object:
    """A DataFrame becomes a list of rows. An index that does more than number them becomes a column."""
    if not hasattr(value, "index"):
        return None
    is_numbering = value.index.name is None and list(value.index) == list(range(len(value)))
    table = value if is_numbering or value.ndim == 1 else value.reset_index()
    labels = table.columns if table.ndim == 2 else table.index
    if not labels.is_unique:
        raise TypeError(f"it holds a {type(value).__name__} in which a name is used twice")
    if table.ndim == 2:
        return _with_plain_keys(table.to_dict("records"))
    return table.tolist() if is_numbering else _with_plain_keys(table.to_dict())


def _with_plain_keys(value: Any) -> Any:
    """NumPy's numbers, times, and the tuples that label pandas' groups become keys that JSON has."""
    if isinstance(value, (list, tuple)):
        return list(map(_with_plain_keys, value))
    if not isinstance(value, dict):
        return value
    plain = {_plain_key(key): _with_plain_keys(each) for key, each in value.items()}
    if len(plain) < len(value):
        raise TypeError("it holds two keys that are the same as text")
    return plain


def _plain_key(key: Any) -> object:
    if isinstance(key, tuple):
        return ".".join(str(_plain_key(part)) for part in key if part != "")
    return key if key is None or isinstance(key, (str, int, float)) else _in_json_types(None, key)
