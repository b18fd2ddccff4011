import json

import pytest

from nexus.cli.user.submitting.row_file import RowFile
from nexus.errors import InvalidRequest
from nexus.tables.columns import Columns
from nexus.tables.lines import Hints

SCHEMA = {
    "$defs": {"amount": {"type": "number"}},
    "properties": {
        "code": {"type": "string"},
        "weight_kg": {"anyOf": [{"$ref": "#/$defs/amount"}, {"type": "null"}]},
        "units": {"type": "integer"},
        "urgent": {"type": "boolean"},
        "stops": {"type": "array"},
    },
}


@pytest.fixture
def read(tmp_path):
    def rows(content, schema=SCHEMA, name="rows.txt", **hints):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with RowFile(tmp_path / name) as file:
            file.load(Columns(schema), {}, Hints(**hints))
            return list(map(json.loads, file))

    return rows


@pytest.mark.parametrize(
    "content",
    [
        "code,weight_kg,urgent\n007,1234.5,true\nø,0.125,\n",
        "\ufeffScenarios; May\r\n\r\n Code ;Weight KG;URGENT;\r\n007;1.234,5;TRUE;\r\n;;;\r\nø;0,125;;",
        'sep=|\nurgent|code|weight_kg\nyes|007|"1,234.50"\nurgent|code|weight_kg\n|ø|.125\n',
        'code, weight_kg, urgent\r007, 1 234.5, 1\r"ø", 1.25E-1, \r',
        "code\tweight_kg\turgent\n007\t1234,5\tY\nø\t0,125\t\n".encode("utf-16"),
        '{"code": "007", "weight_kg": 1234.5, "urgent": true}\r\n\n{"code": "ø", "weight_kg": 0.125}',
        '[{"code": "007", "weight_kg": 1234.5, "urgent": true},\n {"code": "ø", "weight_kg": 0.125}]',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == [
        {"code": "007", "weight_kg": 1234.5, "urgent": True},
        {"code": "ø", "weight_kg": 0.125},
    ]


def test_without_a_schema_every_cell_stays_as_it_is(read):
    assert read('a,B c,d\n007,"true\n1,5",\n', None) == [{"a": "007", "B c": "true\n1,5", "d": ""}]
    assert read("text\nthis; that\nother\n", None) == [{"text": "this; that"}, {"text": "other"}]


def test_the_decimal_mark_comes_from_the_other_numbers_or_from_the_user(read):
    assert read("code;weight_kg\na;1,234\nb;2,5")[0]["weight_kg"] == 1.234
    assert read("code;weight_kg\na;1,234\nb;2.5")[0]["weight_kg"] == 1234
    assert read("code;weight_kg\na;1.234", decimal_mark=",")[0]["weight_kg"] == 1234
    assert read('units,stops\n"1,000","[1, 2]"\n5.0,') == [{"units": 1000, "stops": [1, 2]}, {"units": 5}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            "code;weight_kg\na;1.234",
            "line 2: `weight_kg`: '1.234' may be 1.234 or 1234. Say which with --decimal",
        ),
        ('code,units\n"a\nb",1\nc,2.5', "line 4: `units`: '2.5' is not a whole number"),
        ("code,weight_kg\na,NaN", "'NaN' is not"),
        ("code,weight_kg\na,1,5", "line 2: it has 3 cells"),
        ("code,weight_kg\na,1\nTotal", "line 3: it has 1 cells"),
        ('code,units\n"a,1\nb,2', "line 2: unexpected end of data"),
        ("code,units\na,1\nTotal,1", "line 3: the row looks like a sum"),
        ("code,Code\na,b", "two columns are named 'code'"),
        (",code\nx,a", "has no name"),
        ("units\tcode\n1.000\ta", "may be 1 or 1000"),
        ("name\nSmith, John\nDoe, Jane", "line 1: this may be the header, or a title"),
        ("1,2\n3,4", "no header"),
        ("code\n", "has no rows"),
        ("", "empty"),
        ('{"a": 1}\n[2]', "line 2: each line must be one JSON object"),
        ("code\nø".encode("cp1252"), "Name its encoding with --encoding"),
        (b"PK\x03\x04", "is not a readable .xlsx or .ods workbook"),
        (b"\xd0\xcf\x11\xe0", "is an .xls workbook, or has a password"),
        ("weight_kg\n95%", "may be 0.95 or 95"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, content, cause):
    with pytest.raises(InvalidRequest) as refusal:
        read(content)

    assert cause in str(refusal.value)


def test_a_row_of_units_is_remarked_on(read, capsys):
    assert len(read("code,weight\n,kg\na,1\nb,2", None)) == 3
    assert "Line 2 has 'kg' above numbers" in capsys.readouterr().err


def test_the_user_can_say_what_cannot_be_told(read):
    assert read("name\nSmith, John\nDoe, Jane", header_line=1, separator="\t")[0] == {"name": "Smith, John"}
    assert read("query\na|b\nc|d", header_line=1) == [{"query": "a|b"}, {"query": "c|d"}]
    assert read("Sales\nid;2020\na;1", header_line=2) == [{"id": "a", "2020": "1"}]


def test_a_comment_an_index_and_a_scenario_named_sum_are_understood(read):
    assert read("# made by hand, v2\n,op,n\n0,max,5\n1,sum,2") == [
        {"op": "max", "n": "5"},
        {"op": "sum", "n": "2"},
    ]


def test_enums_and_patterns_type_cells_too(read):
    schema = {"properties": {"k": {"enum": [1, "auto"]}}, "patternProperties": {"^w_": {"type": "number"}}}

    assert read("k,w_a\n1,2\nauto,3", schema) == [{"k": 1, "w_a": 2}, {"k": "auto", "w_a": 3}]


def test_every_bad_cell_is_named(read):
    with pytest.raises(InvalidRequest) as refusal:
        read("units,urgent\nmany,true\n1,maybe\n")

    assert str(refusal.value).splitlines() == [
        "Cells that cannot be read: 2.",
        "rows.txt, line 2: `units`: 'many' is not a whole number.",
        "rows.txt, line 3: `urgent`: 'maybe' is not true or false.",
    ]


def test_a_german_excels_plain_csv_is_read(read):
    properties = {
        "city": {"type": "string"},
        "share": {"type": "number", "maximum": 1},
        "level": {"type": "number", "maximum": 100},
        "day": {"type": "string", "format": "date"},
        "open": {"type": "boolean"},
    }
    content = "city;share;level;day;open\r\n"
    content += "Århus;95%;2,5 %;31.01.2027;WAHR\r\n5%;0,5%;7;01.02.2027;FALSCH\r\n"

    assert read(content.encode("cp1252"), {"properties": properties}, encoding="windows-1252") == [
        {"city": "Århus", "share": 0.95, "level": 2.5, "day": "2027-01-31", "open": True},
        {"city": "5%", "share": 0.005, "level": 7, "day": "2027-02-01", "open": False},
    ]


def test_the_order_of_a_date_comes_from_the_other_dates_or_from_the_user(read):
    schema = {"properties": {"day": {"type": "string", "format": "date"}}}

    assert read("day\n01/02/2027\n1/31/2027", schema) == [{"day": "2027-01-02"}, {"day": "2027-01-31"}]
    assert read("day\n01/02/2027", schema, date_order="day-first") == [{"day": "2027-02-01"}]
    with pytest.raises(InvalidRequest, match=r"may be 2027-02-01 or 2027-01-02.*--dates"):
        read("day\n01/02/2027", schema)


def test_rows_may_lack_the_headers_last_separator_where_any_column_is_a_date(read):
    schema = {"additionalProperties": {"type": "string", "format": "date"}}

    assert read("from,to,\n1/31/2027,2/1/2027", schema) == [{"from": "2027-01-31", "to": "2027-02-01"}]


@pytest.mark.parametrize("reference", ["#/$defs/a~1b%20c/anyOf/0", "#whole"])
def test_any_local_reference_types_a_cell(read, reference):
    definitions = {"a/b c": {"anyOf": [{"$anchor": "whole", "type": "integer"}]}}

    assert read("k\n7", {"$defs": definitions, "properties": {"k": {"$ref": reference}}}) == [{"k": 7}]


def test_an_accountants_negatives_and_full_width_digits_are_numbers(read):
    rows = read("weight_kg\n(17.75)\n17.75-\n\uff11\uff12\uff0e\uff15")

    assert [row["weight_kg"] for row in rows] == [-17.75, -17.75, 12.5]
