"""Reading YAML that people write, with the values that kubectl would give it.

libyaml reads the syntax, and kubectl's parser is a port of it. No Python library shares kubectl's
choice of types, which has the booleans of YAML 1.1 and the numbers of YAML 1.2, so that is set here.
"""

import json
import math
import re
from collections.abc import Hashable, Iterable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.cyaml import CParser  # type: ignore[attr-defined]
from yaml.resolver import BaseResolver

from nexus.templates.fields import Fault

_TAG = "tag:yaml.org,2002:"
_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_OCTAL = r"[-+]?0[0-7]*"
_UNQUOTED = {
    "null": "~|null|Null|NULL|",
    "bool": f"{_TRUE}|n|N|no|No|NO|false|False|FALSE|off|Off|OFF",
    "int": "[-+]?(?:[0-9]+|0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+)",
    "float": r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)",
    "merge": "<<",
}
# Text that is copied from a web page or a chat has these in place of spaces.
_ODD_SPACE = "[\u00a0\u2002-\u200b\u202f\u3000]"
_MISPLACED_SPACE = re.compile(rf"(?:^[ -]*|: *){_ODD_SPACE}")
_ODD_SPACE_FAULT = "has a no-break or other special space where YAML needs a plain one"


class _Problem(yaml.MarkedYAMLError):
    """A YAML error that is in our own words, and quotes no value."""

    def __init__(self, reason: str, line: int) -> None:
        super().__init__(problem=reason, problem_mark=yaml.Mark("", 0, line, 0, None, 0))


class _Types(BaseResolver):
    def resolve(self, kind: type[yaml.Node], value: Any, implicit: object) -> Any:
        if isinstance(value, str) and re.match("[-+0-9]", value):
            value = value.replace("_", "")
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


class _Loader(Composer, CParser, SafeConstructor, _Types):
    """A YAML loader that uses Python's composer, because libyaml's overflows the stack on deep nesting."""

    def __init__(self, text: str, *, is_manifest: bool) -> None:
        self._is_manifest = is_manifest
        CParser.__init__(self, text)
        for base in (Composer, SafeConstructor, _Types):
            base.__init__(self)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()
        if isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent) and event.anchor:
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor's name be used again.
        if isinstance(event, yaml.ScalarEvent) and event.start_mark and not event.style:
            if _MISPLACED_SPACE.search(event.value):
                raise _Problem(_ODD_SPACE_FAULT, event.start_mark.line)
            if "?" in event.value and isinstance(parent, yaml.CollectionNode) and parent.flow_style:
                raise _Problem("inside [] or {}, kubectl takes a ? only in quotes", event.start_mark.line)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping: dict[Hashable, Any] = {}
        own: set[Hashable] = set()
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._merged(source)
                    if clash := own & merged.keys():  # kubectl and YAML's standard differ on which wins.
                        raise _Problem(f"`<<` must come before {clash.pop()!r}", key.start_mark.line)
                    mapping |= merged
                continue
            name = self.construct_object(key)
            if not isinstance(name, str | int | float):
                raise _Problem("a key must be text: put it in quotes", key.start_mark.line)
            if (name := name if isinstance(name, str) else json.dumps(name)) in own:
                raise _Problem(f"{name!r} is given twice", key.start_mark.line)
            own.add(name)
            mapping[name] = self.construct_object(value)
        return mapping

    def _merged(self, node: yaml.Node) -> dict[Hashable, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise _Problem("`<<` takes a mapping, or a list of them", node.start_mark.line)
        # The result is kept, or merges of merges would take exponential time.
        if "merged" not in vars(node):
            vars(node)["merged"] = self.construct_mapping(node)
        return vars(node)["merged"]  # type: ignore[no-any-return]

    def boolean(self, node: yaml.ScalarNode) -> bool | str:
        if len(node.value) == 1 and not self._is_manifest:
            return str(node.value)
        if not re.fullmatch(_UNQUOTED["bool"], node.value):
            raise ValueError(f"{node.value[:64]!r} is not true or false")
        return bool(re.fullmatch(_TRUE, node.value))

    def integer(self, node: yaml.ScalarNode) -> int:
        text = node.value.replace("_", "")
        return int(text, 8 if re.fullmatch(_OCTAL, text) else 10 if text.lstrip("+-").isdigit() else 0)

    def number(self, node: yaml.ScalarNode) -> float | str:
        if node.value[-1].isalpha():
            raise _Problem("JSON has no infinity or NaN, and so Kubernetes has none", node.start_mark.line)
        return _number(node.value)


class _Dumper(yaml.SafeDumper, _Types):
    """Quotes what either kubectl or PyYAML would not read as text."""


for _name, _pattern in _UNQUOTED.items():
    for _resolver in (_Types, _Dumper):
        _resolver.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)
_Loader.add_constructor(f"{_TAG}bool", _Loader.boolean)  # type: ignore[type-var]
_Loader.add_constructor(f"{_TAG}int", _Loader.integer)  # type: ignore[type-var]
_Loader.add_constructor(f"{_TAG}float", _Loader.number)  # type: ignore[type-var]
for _name in ("merge", "timestamp"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_scalar)  # type: ignore[type-var]


def load_all(content: bytes | str, *, is_manifest: bool = False) -> list[Any]:
    """Return the documents that are not empty. Give any error to `fault_of`.

    `y` and `n` are booleans only in a manifest, which must mean what it would in a cluster.
    """
    text = content if isinstance(content, str) else content.decode(json.detect_encoding(content))
    with suppress(json.JSONDecodeError):  # YAML has no surrogate pairs, so kubectl also tries JSON first.
        return [json.loads(text, object_pairs_hook=_unique, parse_float=_number, parse_constant=str)]
    loader = partial(_Loader, is_manifest=is_manifest)
    try:
        return [each for each in yaml.load_all(text, loader) if each is not None]  # type: ignore[arg-type]
    except (yaml.scanner.ScannerError, yaml.parser.ParserError) as error:
        # libyaml puts the end of the text on a line of its own, which the file may not have.
        last = min(error.problem_mark.line if error.problem_mark else 0, text.count("\n"))
        error.problem_mark = yaml.Mark("", 0, last, 0, None, 0)
        for number, line in enumerate(text.splitlines()[: last + 1]):
            if not line.lstrip(" ").startswith("#") and _MISPLACED_SPACE.search(line):
                raise _Problem(_ODD_SPACE_FAULT, number) from None
            if number == last and re.match(" *\t", line):
                raise _Problem("is indented with a tab, where YAML needs spaces", number) from None
        raise


def load(content: bytes | str) -> Any:
    """Return the only document, or None if there is none."""
    first, *others = load_all(content) or [None]
    if others:
        raise yaml.MarkedYAMLError(problem="has more than one document")
    return first


def dump(document: object, *, is_compact: bool = False) -> str:
    return yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, default_flow_style=None if is_compact else False
    )


def fault_of(error: Exception) -> Fault:
    """Describe any error from loading. A tag such as `!!int many` raises whatever its constructor does."""
    if isinstance(error, yaml.MarkedYAMLError):
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else ""
        return line, ", ".join(filter(None, (error.context, error.problem)))
    if isinstance(error, UnicodeDecodeError):
        number = error.object.count(b"\n", 0, error.start) + 1
        return f"line {number}", "is not UTF-8. Save the file as UTF-8"
    if isinstance(error, RecursionError):
        return "", "is nested too deeply"
    return "", f"{type(error).__name__}: {error}".partition("\n")[0]


def discreet_fault_of(error: Exception) -> Fault:
    """Describe an error in a file that holds passwords.

    The library's own message may quote a value, such as `*secret`.
    """
    line, reason = fault_of(error)
    return line, reason if isinstance(error, _Problem | UnicodeError) else "is not valid YAML"


def _number(text: str) -> float | str:
    """Parse a number as Kubernetes does.

    It holds JSON, in which Helm's `2.592e+06` is the integer 2592000.
    """
    number = float(text.replace("_", ""))
    if math.isinf(number):
        return text
    return int(Decimal(repr(number))) if number.is_integer() and abs(number) < 1e21 else number


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise yaml.MarkedYAMLError(problem=f"{key!r} is given twice")
        mapping[key] = value
    return mapping
