"""The flags that say how to read a file of rows, where the file itself is ambiguous."""

import io
from enum import StrEnum
from typing import Annotated

import typer

from nexus.errors import InvalidRequest
from nexus.tables import spellings
from nexus.tables.lines import Hints

_PANEL = "If it cannot be told from the file"


class DecimalMark(StrEnum):
    POINT = "point"
    COMMA = "comma"


class DateOrder(StrEnum):
    DAY_FIRST = spellings.DAY_FIRST
    MONTH_FIRST = spellings.MONTH_FIRST


Dates = Annotated[
    DateOrder | None,
    typer.Option(help="How the file means a date such as 01/02/2027.", rich_help_panel=_PANEL),
]
Encoding = Annotated[
    str | None, typer.Option(help="The file's encoding, such as windows-1252.", rich_help_panel=_PANEL)
]
SheetName = Annotated[str | None, typer.Option(help="The workbook's sheet to read.", rich_help_panel=_PANEL)]
Decimal = Annotated[DecimalMark | None, typer.Option(help="The file's decimal mark.", rich_help_panel=_PANEL)]
Separator = Annotated[
    str | None, typer.Option(help="The file's separator, such as ';' or tab.", rich_help_panel=_PANEL)
]
HeaderLine = Annotated[
    int | None, typer.Option(min=1, help="The line number of the file's header.", rich_help_panel=_PANEL)
]


def hints_of(
    separator: str | None,
    header_line: int | None,
    decimal: DecimalMark | None,
    encoding: str | None,
    sheet: str | None,
    dates: DateOrder | None = None,
) -> Hints:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError:
        raise InvalidRequest(f"--encoding takes a name such as windows-1252, not {encoding!r}.") from None
    if separator in ("tab", r"\t"):
        separator = "\t"
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InvalidRequest(f"--separator takes one character, or `tab`, not {separator!r}.")
    return Hints(
        separator, header_line, decimal and ".,"[decimal is DecimalMark.COMMA], encoding, sheet, dates
    )
