"""Converts text, as in a cell or a `-p` flag, to the JSON value that the template's schema asks for."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec import Raw

from nexus.tables.spellings import DAY_FIRST, MONTH_FIRST, TRUTHS, date_readings

MAX_REFERENCES = 100
MAX_DIGITS = 400
# This type is our own. A value that is none of the other types stays text, as `4Gi` does.
OR_TEXT = "text otherwise"

MAX_EXACT = 10**15  # A spreadsheet keeps 15 digits.

# Beside its types, a schema gives these hints on how to read a cell.
DATE, DATE_TIME, UP_TO_ONE, UP_TO_HUNDRED = "#date", "#date-time", "#fraction", "#percent"

_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_FULL_WIDTH = {code + 0xFEE0: code for code in b"+,-.0123456789"}
_GROUPERS = " '\u00a0\u202f\u2019"
_NUMBERS = {
    mark: re.compile(
        rf"([-+]?)(?=\{mark}?\d)(\d*|[1-9]\d{{0,2}}(?:[{other}{_GROUPERS}]\d{{3}})+)"
        rf"(?:\{mark}(\d*))?([eE][-+]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}


class Number(str):
    """A workbook's cell that holds a number, written as in JSON."""


class Percentage(Number):
    """A workbook's cell that is formatted as a percentage: it holds 0.95 and shows 95%."""


class Boolean(str):
    """A workbook's cell that holds `true` or `false`."""


class Columns:
    """What a schema says of each parameter."""

    def __init__(self, schema: dict[str, Any] | None) -> None:
        self._root = schema or {}
        self.types: dict[str, set[str]] = {}
        self.required: set[str] = set(self._root.get("required", ()))
        self._other_types: set[str] = set()
        self._types_by_pattern: dict[re.Pattern[str], set[str]] = {}
        for part in self._parts(self._root):
            for name, field in part.get("properties", {}).items():
                self.types.setdefault(name, set()).update(self._types_of(field))
            for pattern, field in part.get("patternProperties", {}).items():
                # Python cannot compile a pattern such as \p{L}. Its cells stay text, and the server judges
                # them.
                with suppress(re.error):
                    self._types_by_pattern[re.compile(pattern)] = self._types_of(field)
            self._other_types |= self._types_of(part.get("additionalProperties"))
        loose = [_loosely(name) for name in self.types]
        self._by_loose_name = {
            key: name for key, name in zip(loose, self.types, strict=True) if loose.count(key) == 1
        }

    def name_for(self, heading: str) -> str:
        """Return the parameter that a heading names.

        For example, `Capacity kg` is the schema's `capacity_kg`.
        """
        heading = heading.strip()
        return heading if heading in self.types else self._by_loose_name.get(_loosely(heading), heading)

    def known_among(self, headings: Iterable[str]) -> int:
        return len(set(map(self.name_for, headings)) & self.types.keys())

    def types_of(self, name: str) -> set[str]:
        """Return a parameter's JSON types.

        A string that the schema spells out, as in an enum, is included as `=TEXT`.
        """
        matched = (types for pattern, types in self._types_by_pattern.items() if pattern.search(name))
        return self.types.get(name) or next(matched, set() if name in self.types else self._other_types)

    def _types_of(self, schema: object) -> set[str]:
        types: set[str] = set()
        remarks: set[str] = set()
        for part in self._parts(schema):
            named = part.get("type", ())
            values = [part["const"]] if "const" in part else part.get("enum", ())
            types.update(() if values else [named] if isinstance(named, str) else named)
            types.update(
                f"={each}" if isinstance(each, str) else _TYPE_NAMES.get(type(each), "null")
                for each in values
            )
            if part.get("format") in ("date", "date-time"):
                remarks.add(f"#{part['format']}")
            if isinstance(most := part.get("maximum", part.get("exclusiveMaximum")), int | float):
                remarks.update([UP_TO_ONE] if most <= 1 else [UP_TO_HUNDRED] if most == 100 else [])
        return types and types | remarks

    def _parts(self, schema: object) -> Iterator[dict[str, Any]]:
        """Yield the schema, and the schemas that it refers to or combines."""
        pending = [schema]
        for _ in range(MAX_REFERENCES):
            if pending and isinstance(part := pending.pop(), dict):
                yield part
                pending += [each for keyword in ("allOf", "anyOf", "oneOf") for each in part.get(keyword, ())]
                if str(part.get("$ref")).startswith("#"):
                    pending.append(self._target(unquote(part["$ref"][1:])))

    def _target(self, name: str) -> object:
        """Resolve a reference. `name` is a JSON Pointer or an anchor."""
        if name and not name.startswith("/"):
            return next(_anchored(self._root, name), None)
        target: Any = self._root
        for step in name.split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            target = (
                target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
            )
        return target


def _anchored(part: object, name: str) -> Iterator[object]:
    if isinstance(part, dict) and (part.get("$anchor") == name or part.get("$id") == f"#{name}"):
        yield part
    for each in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from _anchored(each, name)


def is_text(types: set[str]) -> bool:
    return not types or "string" in types


def typed(text: str, types: set[str], decimal_mark: str | None, date_order: str | None = None) -> Raw:
    """Convert a cell to JSON.

    Text stays text wherever it may. A `ValueError` has a message that reads on from the value.
    """
    if isinstance(text, Number) and (number := _stored_number(text, types)):
        return Raw(number.encode())
    if isinstance(text, Boolean) and (not types or "boolean" in types):
        return Raw(text.encode())
    if is_text(types) or f"={text}" in types:
        return Raw(msgspec.json.encode(_as_formatted(text, types, date_order)))
    if f"={(text := text.strip())}" in types:
        return Raw(msgspec.json.encode(text))
    if types & {"integer", "number"} and (number := _written_number(text, types, decimal_mark)):
        return Raw(number.encode())
    if "boolean" in types and text.lower() in TRUTHS:
        return Raw(TRUTHS[text.lower()])
    if "null" in types and text.lower() in ("null", ""):
        return Raw(b"null")
    if types & {"array", "object"} and text.startswith(("[", "{")):
        try:
            return Raw(msgspec.json.format(text.encode(), indent=-1))
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"is not valid JSON ({error})") from None
    if OR_TEXT in types and not readings(text):
        return Raw(msgspec.json.encode(text))
    words = {"integer": "a whole number", "number": "a number", "boolean": "true or false", "null": "empty"}
    wanted = (
        repr(name[1:]) if name[0] == "=" else words.get(name, f"a JSON {name}")
        for name in sorted(types - {OR_TEXT, DATE, DATE_TIME, UP_TO_ONE, UP_TO_HUNDRED})
    )
    raise ValueError("is not " + " or ".join(wanted))


def _stored_number(cell: Number, types: set[str]) -> str | None:
    """Return the cell's number, or None if the schema wants no number, or not this one."""
    if not types:
        return cell
    if "number" not in types and abs(float(cell)) >= MAX_EXACT:
        raise ValueError(
            "has more digits than a spreadsheet keeps. Format the cell as text, and type it again"
        )
    if isinstance(cell, Percentage) and _counts_percent(types):
        cell = Number(f"{Decimal(cell).scaleb(2):f}")
    if "number" in types:
        return cell
    shown = Number(f"{float(cell):.15g}")  # A formula may store 7.000000000000002, and shows 7.
    return readings(shown, is_whole=True).get(".") if "integer" in types else None


def _written_number(text: str, types: set[str], decimal_mark: str | None) -> str | None:
    found = readings(bare_number(text), is_whole="number" not in types)
    if decimal_mark not in found and len(set(found.values())) > 1:
        raise ValueError(
            f"may be {found['.']} or {found[',']}. Say which with --decimal point or --decimal comma"
        )
    number = found.get(decimal_mark) if decimal_mark else next(iter(found.values()), None)
    if not (number and text.endswith("%")) or _counts_percent(types):
        return number
    sign, digits, exponent = Decimal(number).as_tuple()
    fraction = f"{Decimal((sign, digits, int(exponent) - 2)):f}"
    if UP_TO_ONE not in types:
        raise ValueError(
            f"may be {fraction} or {number}. Write one of those, or give the schema a `maximum` of 1 or 100"
        )
    return fraction


def _counts_percent(types: set[str]) -> bool:
    """Return whether 95% means 95, because the parameter goes up to 100 or cannot be 0.95."""
    return UP_TO_HUNDRED in types or "number" not in types


def _as_formatted(text: str, types: set[str], date_order: str | None) -> str:
    """Write a date as the schema's `format` wants it.

    Text that is not a date is left for the server to refuse.
    """
    if DATE_TIME in types:
        return re.sub(r"^([0-9]{4}-[0-9]{2}-[0-9]{2}) (?=[0-9])", r"\1T", text.strip())
    found = date_readings(text) if DATE in types else {}
    if date_order not in found and len(set(found.values())) > 1:
        raise ValueError(
            f"may be {found[DAY_FIRST]} or {found[MONTH_FIRST]}. Write one of those or, for a file, "
            f"give --dates {DAY_FIRST} or --dates {MONTH_FIRST}"
        )
    if date_order and found and date_order not in found and "." not in text:
        raise ValueError(f"is not a date that is written {date_order}")
    return found.get(date_order or "") or next(iter(found.values()), str(text))


def bare_number(text: str) -> str:
    """Normalise a number's text.

    It loses its percent sign and gets plain digits, and an accountant's `(5)` or `5-` becomes `-5`.
    """
    if isinstance(text, Number):
        return text
    text = text.translate(_FULL_WIDTH).strip().removesuffix("%")
    negative = re.fullmatch(r"\((.+)\)|(.+)-", text)
    return f"-{negative[1] or negative[2]}" if negative else text


def readings(text: str, *, is_whole: bool = False) -> dict[str, str]:
    """Return the text as a JSON number, digit for digit, for each decimal mark with which it is a number."""
    found = {}
    for mark, pattern in _NUMBERS.items() if len(text) <= MAX_DIGITS else ():
        if match := (_NUMBERS["."] if isinstance(text, Number) else pattern).fullmatch(
            text.strip().replace("\u2212", "-")
        ):
            sign, whole, fraction, exponent = match.groups("")
            digits = re.sub(r"\D", "", whole).lstrip("0") or "0"
            number = sign.strip("+") + digits + (fraction and f".{fraction}") + exponent
            if not is_whole:
                found[mark] = number
            elif Decimal(number) == int(Decimal(number)):
                found[mark] = str(int(Decimal(number)))
    return found


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
