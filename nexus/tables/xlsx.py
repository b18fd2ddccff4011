"""Writes a table as an Excel workbook, and changes no value silently."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from tempfile import TemporaryDirectory
from typing import IO, Any

from xlsxwriter import Workbook

from nexus.runs.text.result_cells import text_of_cell

MAX_ROWS = 1_048_575  # This many rows fit below the header.
MAX_CHARACTERS = 32_767  # This many characters fit in a cell, counted in UTF-16.
MAX_WHOLE_DIGITS = 15  # Excel shows zeros for any further digits.
MAX_FLOAT_DIGITS = 17

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")


class _Exact(float):
    """A number that is written with all its digits.

    XlsxWriter formats a number with 16, where a float may need 17.
    """

    def __format__(self, _: str) -> str:
        return repr(self)


def write_workbook(file: IO[bytes], header: Sequence[str], rows: Iterable[Sequence[str | None]]) -> None:
    """Write the workbook. Each cell is given as JSON."""
    with (
        TemporaryDirectory() as folder,
        Workbook(file, {"constant_memory": True, "tmpdir": folder, "use_zip64": True}) as book,
    ):
        sheet, bold = book.add_worksheet("Results"), book.add_format({"bold": True})
        # In the general format, Excel shows a whole number of twelve digits as 1.23457E+11.
        whole, plain = book.add_format({"num_format": "0"}), book.add_format()
        sheet.freeze_panes(1, 0)
        for column, name in enumerate(header):
            sheet.set_column(column, column, 38 if name == "id" else min(max(len(name) + 2, 16), 50))
            sheet.write_string(0, column, _fitted(name), bold)
        for row, cells in enumerate(rows, start=1):
            for column, cell in enumerate(cells):
                if cell in ("true", "false"):
                    sheet.write_boolean(row, column, cell == "true")
                elif cell and _is_held_exactly(cell):
                    sheet.write_number(row, column, _Exact(cell), whole if _is_whole(cell) else None)
                elif cell:
                    _write_text(sheet, row, column, _fitted(text_of_cell(cell)), plain)


def _write_text(sheet: Any, row: int, column: int, text: str, plain: object) -> None:
    # XlsxWriter takes a string between <r> and </r> for markup of its own, and would not escape it.
    if text.startswith("<r>") and text.endswith("</r>"):
        sheet.write_rich_string(row, column, text[:1], plain, text[1:])
    else:
        sheet.write_string(row, column, text)


def _is_whole(cell: str) -> bool:
    return cell.lstrip("-").isdigit()


def _is_held_exactly(cell: str) -> bool:
    """Return whether the cell is a number that Excel can hold.

    Any other number is written as text, with all of its digits.
    """
    if not _NUMBER.fullmatch(cell):
        return False
    if _is_whole(cell):
        return len(cell.lstrip("-")) <= MAX_WHOLE_DIGITS
    digits, size = "".join(map(str, Decimal(cell).as_tuple().digits)).rstrip("0"), abs(float(cell))
    return not digits or (len(digits) <= MAX_FLOAT_DIGITS and 1e-307 < size < 1e308)


def _fitted(text: str) -> str:
    if len(units := text.encode("utf-16-le")) <= 2 * MAX_CHARACTERS:
        return text
    mark = f"[nexus: Only the start of {len(text):,} characters fits a cell. CSV and JSON Lines have all.] "
    return mark + units[: 2 * (MAX_CHARACTERS - len(mark))].decode("utf-16-le", errors="ignore")
