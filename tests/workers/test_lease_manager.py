import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus.errors import SetupError
from nexus.runtime.context import Duty
from nexus.shards.discovery import ShardSource
from nexus.store.queries.fleet import leases
from nexus.store.queries.fleet.members import Profile, Role
from nexus.workers import control_loop, controller_groups
from nexus.workers.control_loop import Routine
from nexus.workers.embedded import EmbeddedHost
from nexus.workers.health import health_of
from nexus.workers.lease_manager import Crew
from nexus.workers.membership import LEASE_SECONDS, Membership
from nexus.workers.sharing import share_out
from tests.support.processes import eventually

LEASES = st.sampled_from("abcdef")
WORKERS = st.sampled_from("xyz")


@given(st.dictionaries(WORKERS, st.sets(LEASES)), st.dictionaries(LEASES, WORKERS))
def test_every_lease_on_offer_goes_to_a_worker_that_can_hold_it_and_the_shares_settle(offers, holders):
    for _ in range(4):
        holders = share_out(offers, holders)

    assert holders.keys() == set().union(*offers.values())
    assert all(lease in offers[holder] for lease, holder in holders.items())
    assert share_out(offers, holders) == holders


def test_a_new_worker_gets_its_share_and_no_other_lease_moves():
    before = {"a": "x", "b": "x", "c": "x", "d": "y", "e": "y", "f": "y"}

    after = share_out(dict.fromkeys("xyz", "abcdef"), before)

    assert sorted(holder for lease, holder in after.items() if holder != before[lease]) == ["z", "z"]


def test_nudges_that_come_during_a_step_lead_to_one_more():
    steps, may_end = [], threading.Event()
    duty = Routine("duty", lambda: steps.append(1) or (may_end.wait() and None), rest=lambda: 3600).start()
    eventually(lambda: steps)

    for _ in range(50):
        duty.perform()
        duty.wake()
    may_end.set()
    eventually(lambda: len(steps) > 1)
    duty.join(time.monotonic() + 30)
    duty.stop()

    assert len(steps) == 2


def test_a_nudge_within_the_gap_is_served_when_that_ends():
    steps = []
    duty = Routine("duty", lambda: steps.append(time.monotonic()), rest=lambda: 3600, gap=0.3)
    began = time.monotonic()
    duty.start()
    eventually(lambda: steps)

    duty.perform()
    duty.wake()
    eventually(lambda: len(steps) == 2)
    duty.stop()

    assert steps[1] >= began + 0.3


def test_a_step_whose_summons_nobody_answers_is_taken_all_the_same():
    order = []
    duty = Routine(
        "duty", lambda: order.append("step"), lambda: 3600, lambda: not order.append("summons")
    ).start()

    eventually(lambda: "step" in order)
    duty.stop()

    assert order == ["summons", "step"]


def test_a_task_that_comes_within_the_gap_is_served_after_it_without_another_summons():
    order = []
    duty = Routine(
        "duty", lambda: order.append("step"), lambda: 3600, lambda: not order.append("summons"), gap=0.5
    )
    duty.perform()
    duty.perform()
    duty.start()

    eventually(lambda: len(order) > 1)
    duty.stop()

    assert order == ["step", "step"]


@pytest.fixture
def start_crew(pipeline, monkeypatch):
    # By the test's clock every member's mark is old, and retention would delete one before its member joins.
    monkeypatch.setattr(controller_groups.Retention, "step", lambda _: None)

    def start(name, sources):
        context = dataclasses.replace(pipeline.context, holder=name)
        membership = Membership(context, Profile(Role.WORKER, ("key",), "nexus"))
        membership.join()
        crew = Crew(context, membership, lambda: sources, EmbeddedHost(print))
        stack.callback(crew.stop)
        crew.beat()
        return crew

    with ExitStack() as stack:
        yield start


def test_a_live_worker_whose_duty_is_stuck_is_unhealthy_and_hands_its_lease_on(
    pipeline, start_crew, monkeypatch
):
    may_go_on = threading.Event()
    monkeypatch.setattr(controller_groups.Scheduler, "step", lambda _: may_go_on.wait() and None)
    monkeypatch.setattr("nexus.workers.lease_manager.HANDOVER_SECONDS", 0)
    stuck, spare = start_crew("stuck", {}), start_crew("spare", {})
    assert health_of(stuck.routines, True, {}).stalled == []

    monkeypatch.setattr(control_loop, "STALL_SECONDS", 0.5)
    eventually(lambda: stuck.beat() or not stuck.routine(Duty.SCHEDULE, None))
    spare.beat()

    assert health_of(stuck.routines, True, {}).stalled == ["schedule (dispatcher)"]
    assert pipeline.database.read(leases.holders)["dispatcher"] == "spare"
    may_go_on.set()
    eventually(lambda: not health_of(stuck.routines, True, {}).stalled)


def test_a_shard_that_cannot_be_opened_keeps_no_other_lease_from_being_taken(pipeline, start_crew):
    def fail_to_open():
        raise OSError("read-only file system")

    pipeline.database.write(leases.release, [leases.Lease("shard local", 1)])
    crew = start_crew(
        "one",
        {
            "broken": ShardSource("here", b"", fail_to_open),
            "local": ShardSource("here", b"", lambda: pipeline.shard),
        },
    )

    assert crew.routine(Duty.LAUNCH, "local")


def test_a_shard_that_does_not_close_holds_up_no_heartbeat(pipeline, start_crew, monkeypatch):
    may_close = threading.Event()
    monkeypatch.setattr("nexus.workers.lease_manager.HANDOVER_SECONDS", 0.1)
    monkeypatch.setattr(pipeline.shard, "close", may_close.wait)
    pipeline.database.write(leases.release, [leases.Lease("shard local", 1)])
    sources = {"local": ShardSource("here", b"", lambda: pipeline.shard)}
    crew = start_crew("one", sources)
    sources.clear()

    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(crew.beat).result(30)
        finally:
            may_close.set()

    assert pipeline.database.read(leases.holders) == {"dispatcher": "one"}
    monkeypatch.undo()


def test_a_shard_with_live_runs_is_not_looked_for_in_another_place(pipeline, start_crew):
    run_id = pipeline.start()
    pipeline.database.write(leases.release, [leases.Lease("shard local", 1)])
    sources = {"local": ShardSource("elsewhere", b"", lambda: pipeline.shard)}

    crew = start_crew("one", sources)
    assert (crew.routine(Duty.SUPERVISE, "local"), pipeline.stages(run_id)) == (None, ["RUNNING"])

    sources["local"] = ShardSource("here", b"", lambda: pipeline.shard)
    crew.beat()
    assert crew.routine(Duty.SUPERVISE, "local")


def test_after_an_outage_a_misconfigured_newcomer_does_not_displace_those_who_were_there(
    pipeline, monkeypatch
):
    def membership(name, key):
        return Membership(
            dataclasses.replace(pipeline.context, holder=name), Profile(Role.API, (key,), "nexus")
        )

    has_seen_us = threading.Event()
    monkeypatch.setattr(
        "nexus.workers.membership.log", SimpleNamespace(info=lambda *_, **__: has_seen_us.set())
    )
    healthy = membership("healthy", "right")
    healthy.join()
    pipeline.clock.now += 10 * LEASE_SECONDS

    with ThreadPoolExecutor() as pool:
        joining = pool.submit(membership("newcomer", "wrong").join)
        assert has_seen_us.wait(30)
        healthy.renew()

    assert isinstance(joining.exception(), SetupError)
