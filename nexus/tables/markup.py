"""Reads from a workbook's XML what calamine does not pass on.

calamine gives an empty string for an error such as #DIV/0!, and for a formula that was never computed. It
does not tell a percentage from a number. It also allocates a sheet's whole rectangle at once, so that has to
be measured before it reads the sheet.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from xlsxwriter.utility import xl_cell_to_rowcol, xl_col_to_name

MAX_CELLS = 10_000_000

Place = tuple[int, int]  # A place is a row and a column, from 0.

_PERCENT_FORMATS = {"9", "10"}  # These are the ids of the built-in formats.
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')
_NOT_COMPUTED = "is a formula without a stored value. Open the workbook in a spreadsheet and save it"
_IS_TOTAL = "is a total of other rows. Delete its row"
_TOTAL = re.compile(r"(?:SUM|AVERAGE|SUBTOTAL)\((?:\d+[,;])?([A-Z]+)\d+:([A-Z]+)\d+\)")


class TooManyCells(Exception):
    pass


@dataclass
class Markup:
    """What the XML says of one sheet."""

    height: int = 0
    width: int = 0
    faults: dict[Place, str] = field(default_factory=dict)
    percentages: set[Place] = field(default_factory=set)
    # Each merged cell has its height and width.
    merged: dict[Place, tuple[int, int]] = field(default_factory=dict)

    def reach(self, height: int, width: int) -> None:
        self.height, self.width = max(self.height, height), max(self.width, width)
        if self.height * self.width > MAX_CELLS:
            raise TooManyCells


def of_xlsx(archive: ZipFile, sheet: str) -> Markup:
    markup, percent_styles, row = Markup(), _percent_styles(archive), -1
    # XlsxWriter stores 0 for a formula, and asks the spreadsheet to compute it on opening.
    placeholders = ("", "0") if b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml") else ("",)
    for element in _elements(archive, _part_of(archive, sheet), "row", "mergeCell"):
        if _name(element.tag) == "mergeCell":
            first, *_, last = map(xl_cell_to_rowcol, element.attrib["ref"].split(":") * 2)
            markup.merged[first] = last[0] - first[0] + 1, last[1] - first[1] + 1
            continue
        row, column = int(element.get("r", row + 2)) - 1, -1
        for cell in element:
            column = xl_cell_to_rowcol(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
            if not (parts := {_name(part.tag): part.text for part in cell}):
                continue
            markup.reach(row + 1, column + 1)
            if cell.get("t") == "e":
                markup.faults[row, column] = f"is the error {parts.get('v')}"
            elif "f" in parts and (parts.get("v") or "") in placeholders and cell.get("t", "n") == "n":
                markup.faults[row, column] = _NOT_COMPUTED
            elif _is_total(parts.get("f"), column):
                markup.faults[row, column] = _IS_TOTAL
            elif cell.get("s") in percent_styles:
                markup.percentages.add((row, column))
    return markup


def of_ods(archive: ZipFile) -> dict[str, Markup]:
    sheets, markup, row = {}, Markup(), 0
    for element in _elements(archive, "content.xml", "table-row", "table"):
        if _name(element.tag) == "table":
            sheets[_attributes(element)["name"]], markup, row = markup, Markup(), 0
            continue
        rows, column = range(row, row + int(_attributes(element).get("number-rows-repeated", 1))), 0
        for cell in element:
            said = _attributes(cell)
            columns = range(column, column + int(said.get("number-columns-repeated", 1)))
            # LibreOffice gives an error two attributes named `value-type`, in different namespaces.
            kinds = {value for name, value in cell.items() if _name(name) == "value-type"}
            if kinds or "formula" in said:
                markup.reach(rows.stop, columns.stop)
                places = ((each, other) for each in rows for other in columns)
                if "error" in kinds:
                    markup.faults[row, column] = f"is the error {''.join(cell.itertext()).strip()}"
                elif not kinds and not len(cell):
                    markup.faults[row, column] = _NOT_COMPUTED
                elif _is_total(said.get("formula"), column):
                    markup.faults[row, column] = _IS_TOTAL
                elif "percentage" in kinds:
                    markup.percentages.update(places)
                height, width = (int(said.get(f"number-{each}-spanned", 1)) for each in ("rows", "columns"))
                if height * width > 1:
                    markup.merged[row, column] = height, width
            column = columns.stop
        row = rows.stop
    return sheets


def _is_total(formula: str | None, column: int) -> bool:
    """Return whether the formula sums a range of its own column, which no scenario's parameter would."""
    found = formula and _TOTAL.fullmatch(re.sub(r"^of:=|[][$.]", "", formula))
    return bool(found and found[1] == found[2] == xl_col_to_name(column))


def _elements(archive: ZipFile, part: str, *names: str) -> Iterator[Element]:
    with archive.open(part) as file:
        for _, element in iterparse(file):
            if _name(element.tag) in names:
                yield element
                element.clear()


def _part_of(archive: ZipFile, sheet: str) -> str:
    links = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
    sheets = map(_attributes, fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/*"))
    target = {each["name"]: targets[each["id"]] for each in sheets}[sheet]
    return posixpath.normpath(posixpath.join("/xl", target)).lstrip("/")


def _percent_styles(archive: ZipFile) -> set[str]:
    if "xl/styles.xml" not in archive.namelist():
        return set()
    styles = fromstring(archive.read("xl/styles.xml"))
    formats = _PERCENT_FORMATS | {
        each.get("numFmtId")
        for each in styles.iterfind("{*}numFmts/*")
        if "%" in _LITERALS.sub("", each.get("formatCode", ""))
    }
    used = enumerate(styles.iterfind("{*}cellXfs/*"))
    return {str(index) for index, style in used if style.get("numFmtId") in formats}


def _attributes(element: Element) -> dict[str, str]:
    return {_name(name): value for name, value in element.items()}


def _name(qualified: str) -> str:
    return qualified.rpartition("}")[2]
