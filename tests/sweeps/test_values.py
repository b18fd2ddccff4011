"""A value arrives with its meaning, or is refused with its name."""

import dataclasses
import enum
import uuid
from collections import namedtuple
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nexus.client import Refused, RunFailed
from tests.support.manifests import write_manifests
from tests.support.processes import eventually
from tests.sweeps.conftest import python

Point = namedtuple("Point", "x y")
Mode = enum.Enum("Mode", {"FAST": "fast"})
Span = dataclasses.make_dataclass("Span", ["low", "high"])
CYCLE = []
CYCLE.append(CYCLE)

MEANINGS = {
    "labelled series": (pd.Series({"low": 1}), {"low": 1}),
    "plain series": (pd.Series([1, None], dtype="Int64"), [1, None]),
    "filtered series": (pd.Series([5, 6, 7])[1:], {"1": 6, "2": 7}),
    "series by time": (pd.Series([1], pd.to_datetime(["2027-01-31"])), {"2027-01-31T00:00:00": 1}),
    "frame": (pd.DataFrame({"n": [2**60 + 1], "x": [0.5]}), [{"n": 2**60 + 1, "x": 0.5}]),
    "nanoseconds": (np.datetime64("2027-01-31T01:02:03.000000004"), "2027-01-31T01:02:03.000000004"),
    "times": (np.array(["2027-01-31", "NaT"], "datetime64[ns]"), ["2027-01-31T00:00:00", None]),
    "day": ([np.datetime64("2027-01-31"), date(2027, 1, 31)], ["2027-01-31"] * 2),
    "timestamp": (pd.Timestamp("2027-01-31 12:00", tz="Europe/Copenhagen"), "2027-01-31T12:00:00+01:00"),
    "datetime": (datetime(2027, 1, 31, tzinfo=UTC), "2027-01-31T00:00:00Z"),
    "durations": ([timedelta(seconds=90), pd.Timedelta("90s"), np.timedelta64(90_000, "ms")], ["PT90S"] * 3),
    "missing": ([pd.NA, pd.NaT, np.ma.array([1, 2], mask=[0, 1])], [None, None, [1, None]]),
    "path": (Path("data/a.csv"), "data/a.csv"),
    "scalars": ([np.int64(3), np.float64(0.1), np.bool_(True), np.str_("a")], [3, 0.1, True, "a"]),
    "no dimensions": (np.array(2), 2),
    "matrix": (np.eye(2), [[1, 0], [0, 1]]),
    "records": (np.array([(1, 0.5)], [("n", "i4"), ("x", "f8")]), [{"n": 1, "x": 0.5}]),
    "decimal": (Decimal("1.50"), 1.5),
    "fields": ([Point(1, 2), Span(np.int8(1), pd.NA)], [{"x": 1, "y": 2}, {"low": 1, "high": None}]),
    "set": ({"c", "a", "b"}, ["a", "b", "c"]),
    "names": ([Mode.FAST, uuid.UUID(int=0)], ["fast", "00000000-0000-0000-0000-000000000000"]),
}  # fmt: skip
REFUSED = [
    (np.inf, "`parameters.limit` is inf"),
    ([1, float("nan")], "`parameters.limit[1]` is nan"),
    (np.array([[1, -np.inf]]), "`parameters.limit[0][1]` is -inf"),
    (pd.Series({"low": np.float32("nan")}), "`parameters.limit.low` is nan"),
    (Decimal("NaN"), "`parameters.limit` is NaN"),
    (Span(0, float("inf")), "`parameters.limit.high` is inf"),
    ({"raw": b"abc"}, "`parameters.limit.raw` is bytes"),
    (np.array([b"abc"]), "`parameters.limit[0]` is bytes"),
    (1j, "`parameters.limit` is of the type complex"),
    (pd.Timedelta(1), "`parameters.limit` is a duration"),
    (np.timedelta64(1, "M"), "`parameters.limit` is a duration"),
    ({1: "a", "1": "b"}, "`parameters.limit` has the key '1' twice"),
    (pd.Series([1, 2], ["a", "a"]), "`parameters.limit` has the key 'a' twice"),
    ({(1, 2): 3}, "`parameters.limit` has the key (1, 2)"),
    (pd.DataFrame({"n": [1]}, ["first"]), "`parameters.limit` is a DataFrame with an index"),
    ("\udc80", "`parameters.limit` is text that is not valid Unicode"),
    (CYCLE, "`parameters` contains itself"),
]


def test_each_value_arrives_with_its_meaning(nexus):
    echoed = nexus.submit("echo", {name: sent for name, (sent, _) in MEANINGS.items()}).result()

    assert echoed == {name: meaning for name, (_, meaning) in MEANINGS.items()}


def test_a_value_that_json_cannot_carry_is_refused_by_name(nexus, server, tag):
    for value, words in REFUSED:
        with pytest.raises(Refused) as refusal:
            nexus.submit("silent", {"limit": value}, tag=tag)
        assert words in str(refusal.value)
    with pytest.raises(Refused) as refusal:
        nexus.map("silent", [{"x": 1}, {"x": np.nan}], tag=tag)

    assert (list(refusal.value.errors), server.runs(tag=tag)) == ([1], [])


def test_a_frame_is_mapped_by_rows_and_options_may_be_numpys_and_pandas(nexus):
    sweep = nexus.map(
        "square",
        pd.DataFrame({"n": [2, 4]}),
        max_parallel=np.int64(2),
        priority=np.int64(1),
        not_before=pd.Timestamp("2020-01-31"),
    )

    assert sweep.results() == [{"square": 4}, {"square": 16}]


def test_a_result_keeps_its_meaning_or_fails_the_run_by_name(nexus, server):
    source = "import datetime, pathlib; run.set_result(eval(parameters['result']))"
    write_manifests(server.folder / "templates", python("evaluate", source, fatal=[1]))
    eventually(lambda: "evaluate" in server.template_names())
    results = ["{'at': pathlib.Path('a')}", "b'123'", "bytearray(b'abc')", "{'loss': [float('inf')]}"]

    *good, bad = nexus.map("evaluate", [{"result": each} for each in results])

    assert [run.result() for run in good] == [{"at": "a"}, b"123", b"abc"]
    with pytest.raises(RunFailed, match=r"`result.loss\[0\]` is inf"):
        bad.result()


def test_a_flag_whose_comma_may_be_a_decimal_mark_is_refused(server):
    done = server.cli("submit", "square", "-p", "n=1", "-p", "rate=1,250")

    assert (done.returncode, "may be 1250 or 1.250" in done.stderr) == (2, True)
