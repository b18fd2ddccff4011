import csv
import io
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from nexus.access.rights import ANYONE
from nexus.client import Client
from nexus.maintenance.usage import meter
from nexus.runs.accounting.usage import Span, seconds_by_step
from nexus.runs.stages import Propagation
from nexus.service.cancel import cancel
from nexus.service.deletion import delete_runs
from nexus.service.fleet.usage import usage_report
from nexus.store.transitions.attempts.meter import stop_counting
from tests.runners.stepping import new_runners
from tests.support.manifests import asking, queue, template
from tests.support.nexus import bearer
from tests.support.processes import eventually
from tests.support.runners import pooled

HOUR = 3600
LARGE = asking(4, "8Gi", gpus=2)


class Pods:
    """Tells the supervisors when each attempt's pods ran, in hours after the test began."""

    def __init__(self, pipeline):
        self.pipeline, self.zero, self.spans = pipeline, pipeline.clock.now, {}
        for shard in pipeline.shards.values():
            self.disguise(shard)

    def disguise(self, shard):
        def watch(real=shard.watch):
            with closing(real()) as updates:
                update = next(updates)
            jobs = [structs.replace(job, spans=self.spans.get(job.attempt, ())) for job in update.jobs]
            yield structs.replace(update, jobs=jobs)

        shard.watch = watch

    def ran(self, run_id, *periods, now):
        attempt = self.pipeline.run(run_id).attempt
        self.pipeline.clock.now = self.zero + now * HOUR
        self.spans[attempt.id] = tuple(
            Span(str(start), self.zero + start * HOUR, end and self.zero + end * HOUR)
            for start, end in periods
        )
        self.pipeline.supervise(attempt.shard)

    def hours(self, start=-1, end=99, by=("queue",)):
        period = (self.zero + each * HOUR for each in (start, end))
        report = usage_report(self.pipeline.context, ANYONE, *period, by)
        return {
            getattr(row, by[0]): pytest.approx(
                (row.pod_hours, row.cpu_hours, row.memory_gib_hours, row.gpu_hours), abs=0.05
            )
            for row in report.items
        }


@pytest.fixture
def pods(pipeline):
    mobile = {"onLostShard": "relaunch", "lostShardGraceSeconds": 1}
    pipeline.define(
        template("large", "exec sleep 600", computeResources=LARGE, dispatch=mobile),
        pooled("pooled", computeResources=asking(2, "1Gi"), runners={"max": 1}),
    )
    return Pods(pipeline)


def stop(pipeline, run_id, shard="local"):
    cancel(pipeline.context, run_id, "test", "", Propagation.BACKGROUND)
    eventually(lambda: pipeline.clean_up(shard) or pipeline.run(run_id).attempt.state == "REMOVED")


def test_each_pod_counts_once_whether_it_is_live_summed_or_deleted(pipeline, pods):
    run_id = pipeline.start("large")
    pods.ran(run_id, (1, 2), now=2.5)
    pods.ran(run_id, (3, None), now=5)  # The first pod has been deleted, and its retry has started.
    expected = {"default": (3, 12, 24, 6)}

    assert pods.hours() == expected
    stop(pipeline, run_id)
    pipeline.clock.now += HOUR
    for step in (meter, meter, lambda context: delete_runs(context, ANYONE, [pipeline.run(run_id)])):
        assert (pods.hours(), pods.hours(1.5, 3.25), pods.hours(2, 3)) == (
            expected,
            {"default": (0.75, 3, 6, 1.5)},
            {},
        )
        step(pipeline.context)
    assert (pipeline.all_runs(), pods.hours()) == ([], expected)


def test_after_a_restore_a_pod_counts_to_the_backup_unless_its_shard_still_has_it(pipeline, pods):
    gone, kept = pipeline.start("large"), pipeline.start("large")
    for run_id in (gone, kept):
        pods.ran(run_id, (1, None), now=2)
    pods.spans.clear()
    pipeline.clock.now += 50 * HOUR

    pipeline.database.write(stop_counting, pods.zero + 2 * HOUR)
    stop(pipeline, gone)

    assert pods.hours() == {"default": (2, 8, 16, 4)}
    pods.ran(kept, (1, 4), now=53)
    assert pods.hours() == {"default": (4, 16, 32, 8)}


def test_a_run_that_is_deleted_before_it_was_summed_still_counts(pipeline, pods):
    pods.ran(run_id := pipeline.start("large"), (0, None), now=1)
    stop(pipeline, run_id)

    delete_runs(pipeline.context, ANYONE, [pipeline.run(run_id)])

    assert (pipeline.all_runs(), pods.hours()) == ([], {"default": (1, 4, 8, 2)})


def test_a_node_whose_clock_is_wrong_cannot_make_a_pod_outlast_its_attempt(pipeline, pods):
    pods.ran(pipeline.start("large"), (-400_000, 7), now=1)

    assert pods.hours(start=-400_000) == {"default": (1, 4, 8, 2)}


def test_a_run_that_waits_or_is_dry_counts_nothing(pipeline, pods):
    pipeline.submit("large", dry_run=True)
    pipeline.submit("large"), pipeline.schedule()
    pipeline.clock.now += HOUR

    assert pods.hours() == {}


def test_a_run_that_moves_counts_on_each_shard_for_its_time_there(pipeline, pods):
    run_id = pipeline.start("large")
    eventually(lambda: pods.ran(run_id, (0, None), now=1) or pipeline.run(run_id).attempt.started_at)
    pods.disguise(pipeline.add_shard("spare", 2))
    pipeline.lose("local")
    for _ in range(3):
        pipeline.clock.now += 1
        pipeline.advance("spare")

    pods.ran(run_id, (2, None), now=4)

    hours = usage_report(pipeline.context, ANYONE, None, None, ["shard"]).items
    assert [(each.shard, round(each.pod_hours, 1)) for each in hours] == [("local", 1), ("spare", 2)]


def test_a_runner_counts_for_its_whole_life_and_its_runs_add_nothing(pipeline, pods):
    for _ in range(3):
        pipeline.submit("pooled")
    (runner,) = new_runners(pipeline)
    first, *_ = runner.take(3)
    pods.ran(runner.id, (0, None), now=2)
    runner.report(first)
    meter(pipeline.context)

    assert pods.hours(by=["algorithm"]) == {"pooled": (2, 4, 2, 0)}


@given(st.floats(0, 1e6), st.floats(0, 1e5))
def test_steps_divide_a_period_without_gap_or_overlap(start, length):
    assert sum(seconds for _, seconds in seconds_by_step(start, start + length)) == pytest.approx(
        length, abs=1e-6
    )


def test_the_command_the_client_and_the_csv_agree_and_a_team_sees_only_its_own(start_server):
    server = start_server(queue("ours"), queue("theirs"), template("nap", "sleep 1", computeResources=LARGE))
    member = server.new_token("member", "--queue", "ours")
    mine = server.http.post("/api/v1/runs", json={"algorithm": "nap"}, headers=bearer(member)).json()["id"]
    runs = [server.finished(each) for each in (mine, server.submit("nap", queue="theirs"))]
    eventually(lambda: all(server.get(run["id"])["attempts"][0]["endedAt"] for run in runs))

    def usage(*flags, token=server.token):
        return server.cli("usage", "--token", token, *flags)

    rows = list(csv.DictReader(io.StringIO(usage("--by", "Queue, submitter", "--csv").stdout)))
    assert [(row["queue"], row["submitter"]) for row in rows] == [
        ("ours", "token:member"),
        ("theirs", "token:admin"),
    ]
    for row in rows:
        seconds = float(row["podHours"]) * HOUR
        assert (seconds >= 0.99, float(row["gpuHours"]) * HOUR) == (
            True,
            pytest.approx(2 * seconds, abs=0.01),
        )
    with Client(server.url, member) as nexus:
        (own,) = nexus.usage(by=["queue", "shard"]).items
        assert (own.queue, own.shard, own.cpu_hours) == ("ours", "local", float(rows[0]["cpuHours"]))
        assert nexus.usage(end=datetime.now(UTC) - timedelta(hours=1)).items == []
    assert [line.split()[0] for line in usage("--from", "1d").stdout.splitlines()] == [
        "QUEUE",
        "ours",
        "theirs",
        "(total)",
    ]
    assert "not 'team'" in usage("--by", "team").stderr
    assert "must come before its end" in usage("--from", "1d", "--to", "2d").stderr
