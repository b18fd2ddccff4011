"""Finding and counting runs by status, time, id and relation."""

import msgspec
import pytest

from nexus.access.rights import ANYONE, Caller, Grant, Role
from nexus.errors import NotFound
from nexus.runs.filters import RunFilter
from nexus.runs.stages import Propagation, Stage, Status
from nexus.service import sweeps
from nexus.service.cancel import cancel
from nexus.service.deletion import delete_runs
from nexus.service.reading.counts import Impact, count_runs, impact_of_cancel
from nexus.service.requeue import requeue
from nexus.service.runs import details_of, page_of_runs
from nexus.service.submit.intake import Batch, Submission
from tests.support.endings import fail, succeed
from tests.support.processes import eventually


def found(pipeline, reader=ANYONE, **filters):
    """Return the ids that a list gives, oldest first, once the count has been seen to agree."""
    listed, _ = page_of_runs(pipeline.context, reader, RunFilter(**filters), 1000, None)
    counts = count_runs(pipeline.context, reader, RunFilter(**filters), "queue")
    assert counts.statuses == {status: sum(run.status is status for run in listed) for status in Status}
    return [run.id for run in reversed(listed)]


@pytest.mark.parametrize("narrowing", [{}, {"tag": "t"}, {"algorithm": "sleep"}])
def test_a_run_that_is_back_in_its_queue_or_has_not_started_is_waiting(pipeline, narrowing):
    again, running = (pipeline.start(tag="t") for _ in range(2))
    requeue(pipeline.context, ANYONE, pipeline.run(again), None)
    eventually(lambda: pipeline.supervise() or pipeline.clean_up() or pipeline.run(again).lane)
    assigned = pipeline.submit(tag="t", priority=1)
    pipeline.schedule()
    fail(pipeline, failed := pipeline.submit(tag="t"))

    assert pipeline.run(again).stage is Stage.RUNNING
    assert [found(pipeline, statuses=(each,), **narrowing) for each in Status] == [
        [again, assigned],
        [running],
        [],
        [failed],
        [],
    ]
    assert found(pipeline, statuses=(Status.WAITING,), stages=(Stage.RUNNING,), **narrowing) == [again]
    assert found(pipeline, statuses=(Status.FAILED,), stages=(Stage.RUNNING,), **narrowing) == []
    assert found(pipeline, shard="local", **narrowing) == [running, assigned]
    assert count_runs(pipeline.context, ANYONE, RunFilter(), "shard").groups["local"][Status.WAITING] == 1


@pytest.mark.parametrize("narrowing", [{}, {"tag": "t"}])
def test_a_period_has_its_start_and_not_its_end_even_if_runs_were_stored_out_of_order(pipeline, narrowing):
    start, ids = pipeline.clock.now, []
    for offset in (10, 0, 30, 19, 20):
        pipeline.clock.now = start + offset
        ids.append(pipeline.submit(tag="t"))
    succeed(pipeline, ids[1])

    assert found(pipeline, since=start + 10, until=start + 20, **narrowing) == [ids[0], ids[3]]
    assert (
        found(pipeline, until=start + 10, **narrowing)
        == found(pipeline, finished_since=start + 20, **narrowing)
        == [ids[1]]
    )
    assert found(pipeline, since=start + 31, **narrowing) == []


def test_an_id_is_found_by_its_start_among_the_runs_that_one_may_read(pipeline):
    wanted, _ = pipeline.submit(), pipeline.submit()

    assert [found(pipeline, id_start=each) for each in (wanted[:10], wanted, wanted[:4] + "%", "é")] == [
        [wanted],
        [wanted],
        [],
        [],
    ]
    assert found(pipeline, Caller("a", (Grant(Role.VIEWER, ("pass",)),)), id_start=wanted) == []


def test_a_cancel_ends_just_the_runs_that_its_impact_counts(pipeline):
    wanted = sweeps.Wanted("sleep", "grid", None, 1, None, None, None, None, False)
    sweep = sweeps.start_or_resume(pipeline.context, pipeline.catalog.snapshot, ANYONE, wanted)
    (root,) = pipeline.intake.submit_all(Batch([Submission("sleep", msgspec.Raw(b"{}"))], sweep))
    finished = pipeline.submit(parent_id=root)
    grandchild = pipeline.submit(parent_id=finished)
    succeed(pipeline, finished)
    follower = pipeline.submit(after=(grandchild,))
    pipeline.submit("pass", parent_id=follower)
    strict, lenient = (pipeline.submit(after=("grid",), despite_failures=each) for each in (None, True))

    assert (found(pipeline, after=root), found(pipeline, before=follower)) == (
        [strict, lenient],
        [grandchild],
    )
    assert impact_of_cancel(pipeline.context, ANYONE, pipeline.run(root)) == Impact(1, 3, True)
    limited = Caller("a", (Grant(Role.VIEWER, ("sleep",)),))
    assert impact_of_cancel(pipeline.context, limited, pipeline.run(root)) == Impact(1, 2, True)

    cancel(pipeline.context, root, "test", "", Propagation.BACKGROUND)
    pipeline.release()
    assert found(pipeline, statuses=(Status.WAITING,)) == [lenient]


def test_a_run_that_is_deleted_while_it_is_read_is_not_found(pipeline):
    run = pipeline.run(pipeline.submit(dry_run=True))
    delete_runs(pipeline.context, ANYONE, [run])

    with pytest.raises(NotFound):
        details_of(pipeline.context, ANYONE, run)
