import pytest
from msgspec import structs

from nexus.admission.moves import MoveReason
from nexus.admission.pools import Runner
from nexus.admission.queues import QueueLoad
from nexus.controllers import reconcile
from nexus.dispatcher import moves
from nexus.runs.jobs import JobResult
from nexus.runs.schedules.records import Schedule
from nexus.runs.stages import LIVE, Stage
from nexus.runtime import snapshots
from nexus.service.attempts import exchange
from nexus.store import schema
from nexus.store.lists import is_listed
from nexus.store.queries import attempts, deliveries
from nexus.store.queries.fleet import leases
from nexus.store.transitions import accept, finish, report
from nexus.store.transitions.attempts import lease, observe
from tests.walk.files_machine import FilesMachine
from tests.walk.pool_machine import PoolMachine, TwoRunners
from tests.walk.preemption_machine import PreemptionMachine
from tests.walk.schedule_machine import RIVAL_CHANCE, ScheduleMachine
from tests.walk.walk import walk, walk_afresh

SEEDS = range(30)


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_the_invariants_hold_after_every_step(database, tmp_path, seed):
    assert +walk(database, tmp_path, seed), "the walk did too little to show anything"


def test_the_invariants_hold_with_pools(database, tmp_path):
    assert walk(database, tmp_path, 1, kind=PoolMachine)["leases"], "the walk did too little to show anything"


def test_the_invariants_hold_with_files(database, tmp_path):
    assert walk(database, tmp_path, 2, kind=FilesMachine)["checkpoints"], (
        "the walk did too little to show anything"
    )


def test_the_invariants_hold_with_preemption_and_gangs(database, tmp_path):
    assert walk(database, tmp_path, 3, kind=PreemptionMachine)["preemptions"], (
        "the walk did too little to show anything"
    )


def test_the_invariants_hold_with_schedules(database, tmp_path):
    assert walk(database, tmp_path, 4, kind=ScheduleMachine)["ticks"], (
        "the walk did too little to show anything"
    )


def test_a_tick_that_ignores_a_rivals_commit_is_caught(monkeypatch):
    monkeypatch.setattr(Schedule, "__eq__", lambda *_: True)
    # Each tick then stalls while another server takes it.
    monkeypatch.setattr(ScheduleMachine, "happens", lambda self, chance: chance == RIVAL_CHANCE)

    with pytest.raises(AssertionError, match="a tick was not recorded once"):
        [walk_afresh(seed, kind=ScheduleMachine) for seed in SEEDS]


def test_the_invariants_hold_when_every_snapshot_is_reused_for_a_second(monkeypatch):
    monkeypatch.setattr(snapshots, "ALWAYS_COUNTED", -1)
    monkeypatch.setattr(snapshots, "REUSE_SECONDS_PER_ATTEMPT", snapshots.MAX_REUSE_SECONDS)

    assert +walk_afresh(SEEDS[2]), "the walk did too little to show anything"


def without_first_final_stage_wins(patch):
    unguarded = schema.runs.update().where(is_listed(schema.runs.c.id, "ids"))
    patch.setattr(finish, "_FINISH", unguarded.returning(*schema.runs.c["id", "seq"], *finish._FOLLOW_UPS))
    patch.setattr(report, "_ADD_RESULT", schema.results.insert().prefix_with("OR REPLACE"))


def without_the_lease_fence(patch):
    patch.setattr(leases, "require", lambda *_, **__: None)


def without_refusing_ended_attempts(patch):
    patch.setattr(attempts.Recorded, "may_report", True)


def without_hearing_late_reports(patch):
    patch.setattr(attempts.Recorded, "may_report", property(lambda self: self.state in LIVE))


def without_storing_job_results(patch):
    patch.setattr(observe, "store_job_results", lambda *_: None)


def without_quotas(patch):
    patch.setattr(QueueLoad, "short_of", lambda *_: [])


def without_asking_the_template(patch):
    patch.setattr(moves, "reason_to_move", lambda attempt, *_, **__: attempt.may_move and MoveReason("lost"))


def without_telling_evictions(patch):
    def as_success(job, *_):
        return (
            structs.replace(job, result=JobResult.SUCCEEDED) if job.result is JobResult.INTERRUPTED else job
        )

    patch.setattr(reconcile, "_interpreted", as_success)


def without_gates(patch):
    row = accept._row
    patch.setattr(accept, "_row", lambda run, *rest: row(structs.replace(run, after=()), *rest))


def without_owing_webhooks(patch):
    patch.setattr(deliveries, "add", lambda *_: None)


PLANTS = {
    without_first_final_stage_wins: "a final stage changed|changed an outcome",
    without_the_lease_fence: "without its lease",
    without_refusing_ended_attempts: "had ended was heard",
    without_hearing_late_reports: "a report lost to a Job's result",
    without_storing_job_results: "deleted before its outcome was stored|a report lost to a Job's result",
    without_quotas: "over its limit",
    without_asking_the_template: "was to stay moved",
    without_telling_evictions: "explains a run's end",
    without_gates: "was held got a shard",
    without_owing_webhooks: "the webhooks are not",
}
# Few walks meet this bug, so a seed that is known to is tried first.
LUCKY_SEEDS = {"without_asking_the_template": 27}


def seeds_for(plant):
    return sorted(SEEDS, key=lambda seed: seed != LUCKY_SEEDS.get(plant.__name__))


@pytest.mark.slow
@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch)

    with pytest.raises(AssertionError, match=PLANTS[plant]):
        list(map(walk_afresh, seeds_for(plant)))


def without_refusing_late_requests(patch):
    lock = exchange.pools.lock_calling_runner
    patch.setattr(
        exchange.pools,
        "lock_calling_runner",
        lambda *given: (c := lock(*given)) and structs.replace(c, sequence=0),
    )


def without_waiting_for_a_runners_end(patch):
    patch.setattr(Runner, "is_over", property(lambda self: self.holding or self.run.stage.is_final))


def without_giving_back(patch):
    patch.setattr(lease, "give_back", lambda *_, **__: None)


POOL_PLANTS = {
    without_refusing_late_requests: "lost a run that it was executing|two runners execute one run",
    without_giving_back: "runner that is forgotten|stuck",
}


@pytest.mark.slow
@pytest.mark.parametrize("plant", POOL_PLANTS)
def test_a_planted_bug_in_pools_is_caught(plant, monkeypatch):
    plant(monkeypatch)

    with pytest.raises(AssertionError, match=POOL_PLANTS[plant]):
        [walk_afresh(seed, kind=PoolMachine) for seed in seeds_for(plant)]


def test_a_run_that_is_taken_from_a_live_runner_is_caught(monkeypatch):
    assert walk_afresh(0, kind=TwoRunners)[f"pooled runs {Stage.COMPLETED}"]
    without_waiting_for_a_runners_end(monkeypatch)

    with pytest.raises(AssertionError, match="two runners execute one run"):
        walk_afresh(0, kind=TwoRunners)
