import io
import json
import zipfile
from datetime import date

import pytest
from python_calamine import CalamineWorkbook
from xlsxwriter import Workbook

from nexus.cli.user.submitting.row_file import RowFile
from nexus.errors import InvalidRequest
from nexus.runs.text.result_cells import cells_of
from nexus.tables.columns import Columns
from nexus.tables.lines import Hints
from nexus.tables.xlsx import write_workbook

SCHEMA = {
    "properties": {
        "code": {"type": "string"},
        "weight_kg": {"type": "number"},
        "units": {"type": "integer"},
        "level": {"type": "number", "maximum": 100},
    }
}
OPEN_DOCUMENT = "urn:oasis:names:tc:opendocument:xmlns"
NUMBER = '<table:table-cell office:value-type="float" office:value="1.234" %s/>'


@pytest.fixture
def read(tmp_path):
    def rows(content, schema=SCHEMA, **hints):
        (tmp_path / "book").write_bytes(content)
        with RowFile(tmp_path / "book") as file:
            file.load(Columns(schema), {}, Hints(**hints))
            return list(map(json.loads, file))

    return rows


def xlsx(change=lambda book, sheet: None, **sheets):
    with Workbook(content := io.BytesIO(), {"default_date_format": "dd.mm.yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
        change(book, sheet)
    return content.getvalue()


def ods(*rows):
    """The rows follow the heading `weight_kg`."""
    heading = '<table:table-cell office:value-type="string"><text:p>weight_kg</text:p></table:table-cell>'
    spaces = " ".join(f'xmlns:{name}="{OPEN_DOCUMENT}:{name}:1.0"' for name in ("office", "table", "text"))
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in (heading, *rows))
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces} xmlns:calcext="urn:calcext"><office:body><office:spreadsheet>'
            f'<table:table table:name="Plan">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return content.getvalue()


def test_a_sheet_has_the_rules_of_a_csv_file_and_its_cells_types(read):
    def change(book, sheet):
        sheet.write_formula("D4", "=1+2", None, 3)
        sheet.write("E4", 0.07, book.add_format({"num_format": "0.0%"}))

    rows = [["Plan for May"], [], [None, " Code", "Weight KG", "units", "level"], [None, "007", 1.234], []]
    content = xlsx(change, Plan=[*rows, [None, 8000, "2,5", 4.0, 7]])

    assert read(content) == [
        {"code": "007", "weight_kg": 1.234, "units": 3, "level": 7},
        {"code": "8000", "weight_kg": 2.5, "units": 4, "level": 7},
    ]


def test_without_a_schema_a_cell_keeps_its_type(read):
    content = xlsx(Plan=[list("abcde"), ["1", 1, 0.5, True, date(2027, 1, 31)]])

    assert json.dumps(read(content, None)) == '[{"a": "1", "b": 1, "c": 0.5, "d": true, "e": "2027-01-31"}]'


def test_a_cell_that_is_merged_over_rows_counts_in_each(read):
    rows = [["code", "units"], [None, 1], [None, 2]]
    content = xlsx(lambda _, sheet: sheet.merge_range("A2:A3", "north"), Plan=rows)

    assert read(content) == [{"code": "north", "units": 1}, {"code": "north", "units": 2}]


def test_a_number_that_is_merged_across_columns_counts_in_each_and_is_whole_if_it_looks_so(read):
    rows = [["weight_kg", "units"]]
    content = xlsx(lambda _, sheet: sheet.merge_range("A2:B2", 0.07 * 100), Plan=rows)

    assert read(content) == [{"weight_kg": pytest.approx(7), "units": 7}]


def test_a_date_that_contradicts_the_given_order_is_refused(read):
    schema = {"properties": {"day": {"type": "string", "format": "date"}}}
    rows = [["day"], ["01/02/2027"], ["2027-03-04"], ["31 Jan 2027"]]

    assert [row["day"] for row in read(xlsx(Plan=rows), schema, date_order="month-first")] == [
        "2027-01-02",
        "2027-03-04",
        "2027-01-31",
    ]
    with pytest.raises(InvalidRequest, match="is not a date that is written day-first"):
        read(xlsx(Plan=[*rows, ["01/31/2027"]]), schema, date_order="day-first")


def test_a_sheet_is_chosen_by_the_schema_or_by_the_user(read):
    assert read(xlsx(Notes=[["Read me"]], Empty=[], May=[["units"], [5]])) == [{"units": 5}]
    two = xlsx(May=[["units"], [5]], June=[["units"], [6]])
    assert read(two, sheet="june") == [{"units": 6}]
    with pytest.raises(InvalidRequest, match=r"'May', 'June'\. Say which with --sheet"):
        read(two)
    with pytest.raises(InvalidRequest, match=r"has no sheet 'July'\. It has 'May', 'June'"):
        read(two, sheet="July")


def test_an_ods_file_is_read(read):
    padding = '<table:table-cell table:number-columns-repeated="16000"/>'

    assert read(ods(NUMBER % 'table:formula="of:=1.234"' + padding)) == [{"weight_kg": 1.234}]


def with_cell(write):
    return xlsx(lambda _, sheet: write(sheet), Plan=[["code", "units"], ["a", 1]])


def with_zeros(mebibytes):
    with (
        zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/sharedStrings.xml", "w") as part,
    ):
        part.writelines([bytes(1 << 20)] * mebibytes)
    return content.getvalue()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda: with_cell(lambda sheet: sheet.write_formula("B3", "=1/0", None, "#DIV/0!")),
            "cell Plan!B3 is the error #DIV/0!",
        ),
        (
            lambda: with_cell(lambda sheet: sheet.write_formula("B2", "=1+1", None, "")),
            "cell Plan!B2 is a formula without a stored value",
        ),
        (lambda: with_cell(lambda sheet: sheet.write_formula("B2", "=1+1")), "without a stored value"),
        (lambda: with_cell(lambda sheet: sheet.write("B3", "=SUM(B$2:B2)", None, 1)), "B3 is a total"),
        (lambda: ods(NUMBER % "", NUMBER % 'table:formula="of:=SUM([.A2:.A2])"'), "A3 is a total"),
        (lambda: xlsx(Plan=[["code", "units"], ["a", 1], ["b", 2], ["Total", 3], ["A note"]]), "like a sum"),
        (lambda: with_cell(lambda sheet: sheet.write("B2", 2.5)), "cell Plan!B2: `units`: '2.5' is not a"),
        (lambda: with_cell(lambda sheet: sheet.write("A2", 2**60)), "more digits than a spreadsheet keeps"),
        (lambda: with_cell(lambda sheet: sheet.write("XFD1048576", 1)), "more than 10,000,000 cells"),
        (lambda: with_zeros(257), "larger than 256 MiB unpacked"),
        (lambda: with_zeros(1), "is not a readable"),
        (lambda: ods(NUMBER % 'table:number-columns-repeated="99999999"'), "more than 10,000,000 cells"),
        (
            lambda: ods(
                '<table:table-cell table:formula="of:=NA()" office:value-type="string" office:string-value=""'
                ' calcext:value-type="error"><text:p>#N/A</text:p></table:table-cell>'
            ),
            "cell Plan!A2 is the error #N/A",
        ),
    ],
)
def test_what_cannot_be_read_is_named(read, make, cause):
    with pytest.raises(InvalidRequest) as refusal:
        read(make())

    assert cause in str(refusal.value)


def test_a_written_workbook_changes_no_value():
    texts = ["=1+1", "007", "true", "http://example.test", "<r><t>a</t></r>", "a\x1b\n_x0041_", " å "]
    kept = [*texts, 0.1 + 0.2, -5, 10**15 - 1, 1e-300, True]
    as_text = [str(2**70), str(10**15 + 1), "0.12345678901234567891", "1e999", "[1,2]"]
    cells = [*map(json.dumps, kept), *as_text, json.dumps("\U0001f600" * 20_000)]

    write_workbook(content := io.BytesIO(), ["=name"] * len(cells), [cells])

    content.seek(0)
    header, (*values, long) = CalamineWorkbook.from_filelike(content).get_sheet_by_index(0).to_python()
    assert (header[0], values) == ("=name", [*kept, *as_text])
    assert long.startswith("[nexus: Only the start of 20,000 characters fits a cell.")
    assert 32_766 <= len(long.encode("utf-16-le")) / 2 <= 32_767


def test_columns_lose_no_field():
    document = b'{"a.b":1,"a":{"b":2},"none":{},"twice":{"1":1,"1":2}}'

    assert dict(cells_of("result", document)) == {
        'result."a.b"': "1",
        "result.a.b": "2",
        "result.none": "{}",
        "result.twice": '{"1":1,"1":2}',
    }
