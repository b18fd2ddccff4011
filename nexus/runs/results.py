"""Interprets the bytes of a result, for an export and for the client alike."""

import codecs
import json
import re

_CHARSET = re.compile(r'charset="?(utf-?\d+[bel-]*|(?:iso-8859-|windows-|cp|latin-?)\d+)', re.IGNORECASE)
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_JSON_LINES = re.compile(r"[^;]*(jsonl|ndjson|json-lines)", re.IGNORECASE)
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|(NaN|-?Infinity)')
# This decoder only checks, and keeps no values.
_CHECKER = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len)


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


def with_constants_quoted(document: str) -> str:
    """Quote the `NaN` and `Infinity` that Python writes and JSON lacks.

    As strings they keep their meaning.
    """
    if "NaN" not in document and "Infinity" not in document:
        return document
    return _STRING_OR_CONSTANT.sub(lambda match: f'"{match[1]}"' if match[1] else match[0], document)


def _is_json(text: str) -> bool:
    try:
        _CHECKER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True
