import io
import json

import msgspec
import pytest

from nexus.access.rights import ANYONE, Caller, Grant, Role
from nexus.errors import InvalidRequest, TooLarge
from nexus.runs.records import AttemptId
from nexus.runs.stages import Status
from nexus.service import sweeps
from nexus.service.attempts.reports import receive_result
from nexus.service.retry import retry
from nexus.service.submit.intake import Batch, Submission
from nexus.service.sweep_table import columns, views
from nexus.service.sweep_table.models import Wanted
from nexus.store.queries import sweep_blocks
from nexus.store.queries import sweeps as sweep_queries
from tests.support.endings import fail
from tests.support.manifests import queue

LONG = 12345678901234567891
ROWS = [
    ({"c": 10, "kind": "rbf", "seed": LONG}, b'{"score": 0.10000000000000000001, "fit": {"a.b": 1}}'),
    ({"c": 9, "kind": "Linear", "seed": LONG + 1}, b'{"score": NaN}'),
    ({"c": -1.5, "kind": "", "a>b": True}, b'{"score": 0.9}'),
    ({"c": "auto", "kind": "rbf"}, b"\xff\x00"),
    ({"kind": ["a", 1], "big": "x" * 300}, None),
]


class Grid:
    def __init__(self, pipeline):
        self.pipeline, self.tables = pipeline, columns.Tables(pipeline.database)
        pipeline.add_shard("roomy", 10)
        pipeline.define(queue("other"))
        wanted = sweeps.Wanted("sleep", "grid", None, None, None, None, None, None, False)
        self.sweep = sweeps.start_or_resume(pipeline.context, pipeline.catalog.snapshot, ANYONE, wanted)
        self.ids = self.add([row for row, _ in ROWS])
        pipeline.schedule()
        for run_id, (_, result) in zip(self.ids, ROWS, strict=True):
            if result:
                receive_result(
                    pipeline.context,
                    AttemptId(run_id, 1),
                    io.BytesIO(result),
                    len(result),
                    "application/json",
                )

    def add(self, rows, first_row=1, **fields):
        runs = [Submission("sleep", msgspec.Raw(json.dumps(row)), **fields) for row in rows]
        return self.pipeline.intake.submit_all(Batch(runs, self.sweep, first_row))

    def page(self, *where, sort="row", offset=0, statuses=(), reader=ANYONE):
        wanted = Wanted(self.sweep, reader, where, statuses)
        return views.page_of_table(self.pipeline.context, self.tables, wanted, sort, offset, 50)

    def rows(self, *where, **options):
        return [each.row for each in self.page(*where, **options).items]

    def plot(self, x, y):
        return views.plot_of(self.pipeline.context, self.tables, Wanted(self.sweep, ANYONE, (), ()), x, y)


@pytest.fixture
def grid(pipeline, monkeypatch):
    monkeypatch.setattr(columns, "MAX_SHARE_OF_TIME", float("inf"))
    monkeypatch.setattr(sweep_blocks, "BLOCK_ROWS", 3)
    return Grid(pipeline)


def test_cells_keep_their_digits_and_sort_as_numbers(grid):
    first, second, *_, last = grid.page().items

    assert first.cells == {
        "parameters.c": "10",
        "parameters.kind": "rbf",
        "parameters.seed": str(LONG),
        "result.score": "0.10000000000000000001",
        'result.fit."a.b"': "1",
    }
    assert (
        second.cells["result.score"],
        last.cells["parameters.kind"],
        last.cells["parameters.big"][-2:],
    ) == ("NaN", '["a", 1]', "x…")
    assert {
        sort: grid.rows(sort=sort)
        for sort in ("parameters.c", "-parameters.c", "-result.score", "-parameters.kind", "status")
    } == {
        "parameters.c": [3, 2, 1, 4, 5],
        "-parameters.c": [1, 2, 3, 4, 5],
        "-result.score": [3, 1, 2, 4, 5],
        "-parameters.kind": [1, 4, 5, 2, 3],
        "status": [5, 1, 2, 3, 4],
    }
    assert grid.rows(sort="-row", offset=3) == [2, 1]


def test_filters(grid):
    expected = {
        "parameters.c>9": [1],
        "parameters.c <= 9": [2, 3],
        "parameters.c=auto": [4],
        "parameters.c=1e1": [1],
        "parameters.c!=10": [2, 3, 4],
        "parameters.kind~LIN": [2],
        "parameters.kind=": [3],
        f"parameters.seed={LONG + 1}": [2],
        "parameters.a>b=true": [3],
        "row>=4": [4, 5],
    }

    assert {where: grid.rows(where) for where in expected} == expected
    assert grid.rows("parameters.kind=rbf", "result.score<1") == [1]
    assert grid.rows(statuses=[Status.WAITING]) == [5]
    for where, cause in (
        ("result.scroe>1", "Did you mean 'result.score'"),
        ("result.score>0,5", "only numbers"),
        ("x", "must be a column"),
    ):
        with pytest.raises(InvalidRequest, match=cause):
            grid.rows(where)


def test_it_follows_new_ended_and_retried_rows_and_reads_only_their_blocks_again(grid, pipeline, monkeypatch):
    grid.rows()
    read, rows_of = [], sweep_blocks.rows_of
    monkeypatch.setattr(sweep_blocks, "rows_of", lambda *given: read.append(given[-1]) or rows_of(*given))

    fail(pipeline, grid.ids[4])
    assert [each.error for each in grid.page(statuses=[Status.FAILED]).items] == ["it broke"]
    again = retry(pipeline.context, pipeline.intake, ANYONE, [pipeline.run(grid.ids[4])])[grid.ids[4]]
    (far,) = grid.add([{"c": 100}], first_row=2**31 - 1)

    assert [each.id for each in grid.page(statuses=[Status.WAITING]).items] == [again, far]
    assert sorted(read) == [1, 1, (2**31 - 1) // 3]


def test_a_limited_reader_learns_nothing_of_other_rows(grid):
    grid.add([{"secret": 1}], first_row=6, queue="other")
    assert "parameters.secret" in [each.name for each in grid.page().columns]

    page = grid.page(reader=Caller("a", (Grant(Role.VIEWER, queues=("default",)),)))

    assert (page.total, "parameters.secret" in [each.name for each in page.columns]) == (5, False)


def test_a_large_sweep_is_read_in_steps_and_its_plot_keeps_the_extremes(grid, monkeypatch):
    monkeypatch.setattr(columns, "READ_SECONDS", 0)
    monkeypatch.setattr(views, "MAX_POINTS", 2)
    grid.add([{"c": each} for each in (5, 1000, 6, 7, 8)], first_row=6)

    assert [grid.page().unread for _ in range(4)] == [8, 5, 2, 0]
    plot = grid.plot("row", "parameters.c")
    assert (plot.total, len(plot.points) < 8, {-1.5, 1000} <= {each.y for each in plot.points}) == (
        8,
        True,
        True,
    )
    assert [(each.x, each.id) for each in grid.plot("parameters.kind", "result.score").points] == [
        ("rbf", grid.ids[0]),
        ("", grid.ids[2]),
    ]


def test_a_table_beyond_the_limit_is_refused(grid, monkeypatch):
    monkeypatch.setattr(columns, "MAX_BYTES", 300)

    with pytest.raises(TooLarge, match="Download its results instead"):
        grid.rows()


def test_a_sweep_has_no_likely_end_once_its_last_row_is_overdue(pipeline):
    grid = Grid(pipeline)

    def seconds_left():
        progress = pipeline.database.read(sweep_queries.progress, grid.sweep.id, ANYONE)
        return sweeps.seconds_left(pipeline.context, grid.sweep, progress)

    pipeline.database.clock.now += 40
    assert seconds_left() == pytest.approx(10, abs=2)
    pipeline.database.clock.now += 30
    assert seconds_left() is None


def test_long_integers_nan_and_booleans_are_compared_as_they_read(grid):
    expected = {
        f"parameters.seed>{LONG}": [2],
        f"parameters.seed<={LONG}": [1],
        f"parameters.seed!={LONG}": [2],
        "result.score=nan": [2],
        "result.score!=0.9": [1, 2],
        "parameters.a>b=True": [3],
    }

    assert {where: grid.rows(where) for where in expected} == expected
    assert grid.rows(sort="-parameters.seed")[:2] == [2, 1]
    assert [each.x for each in grid.plot("parameters.seed", "row").points] == [float(LONG)] * 2
    for where, cause in (("parameters.c>2,5", "needs one"), ("parameters.big=" + "x" * 300, "first 200")):
        with pytest.raises(InvalidRequest, match=cause):
            grid.rows(where)
