"""Reads from a function's source which parameters it takes, and of which types."""

import ast
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nexus.errors import InvalidRequest, suggest
from nexus.tables.columns import Columns

_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "None": "null"}

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Signature(Columns):
    """A function's parameters. Their type hints let a column of postcodes stay text."""

    def __init__(self, path: Path, name: str) -> None:
        function, is_plain = _find(path, name)
        super().__init__(_schema_of(function) if function else None)
        self._name = name
        self._accepted = set(self.types) if function and is_plain and not function.args.kwarg else None

    def require_known(self, names: Iterable[str]) -> None:
        """Refuse a parameter with which every call would fail."""
        for each in names:
            if self._accepted is not None and each not in self._accepted:
                raise InvalidRequest(
                    f"{self._name} has no parameter {each[:80]!r}.{suggest(each, self._accepted)}"
                )


def _find(path: Path, name: str) -> tuple[_Function | None, bool]:
    """Return the function's definition if it can be found, and whether nothing wraps or replaces it."""
    try:
        tree = ast.parse(path.read_bytes(), path.name)
    except (SyntaxError, ValueError):  # The template's Python may be newer than ours, and has the last word.
        return None, False
    functions = {each.name: each for each in tree.body if isinstance(each, _Function)}
    if name not in functions:
        if name.partition(".")[0] not in (source := ast.unparse(tree)) and "import *" not in source:
            raise InvalidRequest(f"{path.name} has no function {name}.{suggest(name, functions)}")
        return None, False
    is_assigned = any(
        isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store) and each.id == name
        for each in ast.walk(tree)
    )
    return functions[name], not (functions[name].decorator_list or is_assigned)


def _schema_of(function: _Function) -> dict[str, Any]:
    given = function.args
    defaults = dict(zip(reversed(given.args), reversed(given.defaults), strict=False))
    defaults |= {
        each: value for each, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if value
    }
    properties = {}
    for each in (*given.args, *given.kwonlyargs):
        default = defaults.get(each)
        hints = ast.unparse(each.annotation).strip("'").split(" | ") if each.annotation else []
        if not hints and isinstance(default, ast.Constant) and isinstance(default.value, bool):
            hints = ["bool"]  # As text, `no` would count as true.
        is_known = hints and set(hints) <= _TYPES.keys()
        properties[each.arg] = {"type": [_TYPES[hint] for hint in hints]} if is_known else {}
    return {"type": "object", "properties": properties}
