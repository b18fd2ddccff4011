"""How `nexus run` reads flags and cells for a function that has few type hints."""

import json
import os
import threading

import pytest

from nexus.cli.user.submitting.parameters import gather_parameters
from nexus.cli.user.submitting.row_file import RowFile
from nexus.cli.user.submitting.signature import Signature
from nexus.errors import InvalidRequest
from nexus.tables.lines import Hints

SOURCE = """
def dose(mg, name: str = "", times=2, *, halve=False): ...
def open_ended(**options): ...
@decorated
def wrapped(mg): ...
def replaced(mg): ...
replaced = wrap(replaced)
"""


@pytest.fixture
def signature(tmp_path):
    (tmp_path / "dose.py").write_text(SOURCE)
    return lambda name="dose": Signature(tmp_path / "dose.py", name)


def read(path, columns):
    with RowFile(path) as rows:
        columns.require_known(rows.guess_types(columns, Hints()))
        rows.load(columns, {}, Hints())
        return list(map(json.loads, rows))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mg,times\n5,3\n,3\n", [{"mg": 5, "times": 3}, {"times": 3}]),
        ("mg,times\nFalse,1\nTRUE,2\n", [{"mg": False, "times": 1}, {"mg": True, "times": 2}]),
        ("mg,halve\n5,no\n6,1\n", [{"mg": 5, "halve": False}, {"mg": 6, "halve": True}]),
        ("mg,name\nNA,5\nDK,6\n", [{"mg": "NA", "name": "5"}, {"mg": "DK", "name": "6"}]),
    ],
)
def test_a_column_without_a_hint_has_the_type_of_its_cells(signature, tmp_path, text, expected):
    (tmp_path / "rows.csv").write_text(text)

    assert read(tmp_path / "rows.csv", signature()) == expected


def test_a_pipe_is_read_like_a_file(signature, tmp_path):
    os.mkfifo(pipe := tmp_path / "rows.csv")
    threading.Thread(target=pipe.write_text, args=["mg,times\n5,3\n"]).start()

    assert read(pipe, signature()) == [{"mg": 5, "times": 3}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mg,times\n5,3\nNA,3\n", "line 3.*'NA' is not a number"),
        ("mg,tims\n5,3\n", "no parameter 'tims'.*times"),
    ],
)
def test_a_table_that_would_give_wrong_calls_is_refused(signature, tmp_path, text, message):
    (tmp_path / "rows.csv").write_text(text)

    with pytest.raises(InvalidRequest, match=message):
        read(tmp_path / "rows.csv", signature())


def test_flags_may_be_spelt_as_in_python(signature):
    flags = ["mg=None", "times=False", "halve=False", "name=False"]

    parameters = json.loads(bytes(gather_parameters(None, flags, signature(), {})))

    assert parameters == {"mg": None, "times": False, "halve": False, "name": "False"}


def test_an_unknown_flag_is_refused_only_if_the_source_proves_it_wrong(signature):
    for name in ("open_ended", "wrapped", "replaced"):
        assert json.loads(bytes(gather_parameters(None, ["other=1"], signature(name), {}))) == {"other": 1}
    with pytest.raises(InvalidRequest, match="dose has no parameter 'other'"):
        gather_parameters(None, ["other=1"], signature(), {})
