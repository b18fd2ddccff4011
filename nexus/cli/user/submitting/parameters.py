"""Builds a run's parameters from a file and from `-p` flags. Values stay as written, digit for digit."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from nexus.cli.user.submitting.signature import Signature
from nexus.client import File
from nexus.client.uploads import Uploads
from nexus.errors import InvalidRequest
from nexus.tables.cells import bare_number, readings, typed
from nexus.tables.columns import Columns, is_text

_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


def gather_parameters(
    file: Path | None, pairs: list[str], columns: Columns, attached: Mapping[str, msgspec.Raw]
) -> msgspec.Raw:
    document = _read(file) if file else b"{}"
    try:
        parameters = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
    except msgspec.ValidationError:
        raise InvalidRequest(f"{file} must hold one JSON object.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"{file} is not valid JSON: {_locate(document) or error}.") from None
    for pair in pairs:
        key, is_pair, text = pair.partition("=")
        if not (key and is_pair):
            raise InvalidRequest(f"-p takes key=value, not '{pair}'.")
        types = columns.types_of(key)
        if isinstance(columns, Signature) and "string" not in types:
            text = _FROM_PYTHON.get(text, text)
        parameters[key] = _value(key, text, types)
    if isinstance(columns, Signature):
        columns.require_known([*parameters, *attached])
    if not (pairs or attached):
        return msgspec.Raw(document)
    return msgspec.Raw(msgspec.json.encode({**parameters, **attached}))


def attachments(pairs: list[str], uploads: Uploads) -> dict[str, msgspec.Raw]:
    found = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not (name and path):
            raise InvalidRequest(f"--attach takes NAME=PATH, not '{pair}'.")
        try:
            found[name] = msgspec.Raw(msgspec.json.encode(uploads.reference_to(File(path))))
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"--attach {name}: {error}.") from None
    return found


def _read(file: Path) -> bytes:
    content = sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content)).encode()
    except UnicodeError as error:
        raise InvalidRequest(f"{file} is not UTF-8 ({error}). Save it as UTF-8.") from None


def _locate(document: bytes) -> str | None:
    """Describe a syntax error.

    The standard library's parser gives a line and column, where msgspec gives a byte.
    """
    try:
        json.loads(document)
    except (ValueError, RecursionError) as error:
        return str(error)
    return None


def _value(key: str, text: str, types: set[str]) -> msgspec.Raw:
    """Convert a flag's text to the type that the schema gives.

    If the schema gives none, or the text is in double quotes, valid JSON is taken as JSON and anything else
    as text.
    """
    if types and not text.startswith('"'):
        # A file's other numbers tell what the comma in 1,250 means, but a flag has no other numbers.
        found = readings(bare_number(text), is_whole="number" not in types)
        if "," in text and len(set(found.values())) > 1 and not is_text(types) and f"={text}" not in types:
            raise InvalidRequest(
                f"-p {key}: {text!r} may be {found['.']} or {found[',']}. Write one of those."
            )
        try:
            return typed(text, types, ".")
        except ValueError as error:
            raise InvalidRequest(f"-p {key}: {text[:50]!r} {error}.") from None
    try:
        return msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return msgspec.Raw(msgspec.json.encode(text))
