"""A list of any length as one parameter of a statement.

With a parameter for each value, the statement would be compiled and planned anew for each length.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement, GenericFunction


class _JsonList(sa.TypeDecorator[Sequence[Any]]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Sequence[Any] | None, dialect: sa.Dialect) -> str:
        return msgspec.json.encode(value).decode()


class _Elements(GenericFunction[Any]):
    name = "json_each"
    inherit_cache = True
    _register = False


@compiles(_Elements, "postgresql")
def _on_postgresql(element: _Elements, compiler: SQLCompiler, **options: Any) -> str:
    return f"json_array_elements_text(CAST({compiler.process(element.clauses, **options)} AS json))"


def values_of(name: str, like: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """Return a column with a row for each value of the parameter `name`, which have the type of `like`."""
    value = _Elements(sa.bindparam(name, type_=_JsonList())).table_valued("value").c.value
    return sa.cast(value, like.type)


class _IsAmong(FunctionElement[bool]):
    """Its arguments are a column and a subquery."""

    inherit_cache = True


@compiles(_IsAmong)
def _as_subquery(element: _IsAmong, compiler: SQLCompiler, **options: Any) -> str:
    return "{} IN {}".format(*(compiler.process(each, **options) for each in element.clauses))


@compiles(_IsAmong, "postgresql")
def _as_array(element: _IsAmong, compiler: SQLCompiler, **options: Any) -> str:
    """An array is looked up in the column's index. A subquery might be joined with all of the table."""
    return "{} = ANY(ARRAY{})".format(*(compiler.process(each, **options) for each in element.clauses))


def is_listed(column: sa.ColumnElement[Any], name: str) -> sa.ColumnElement[bool]:
    return _IsAmong(column, sa.select(values_of(name, column)).scalar_subquery())
