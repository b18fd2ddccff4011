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
from nexus.runtime.context import Controller
from nexus.shards.discovery import ShardSource
from nexus.store.queries.fleet import leases
from nexus.store.queries.fleet.members import Profile, Role
from nexus.workers import control_loop, controller_groups, threads
from nexus.workers.control_loop import ControlLoop
from nexus.workers.embedded import EmbeddedHost
from nexus.workers.health import health_of
from nexus.workers.lease_manager import LeaseManager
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


def test_wake_ups_that_come_during_a_step_lead_to_one_more():
    steps, may_end = [], threading.Event()
    controller = ControlLoop(
        "test", lambda: steps.append(1) or (may_end.wait() and None), rest=lambda: 3600
    ).start()
    eventually(lambda: steps)

    for _ in range(50):
        controller.perform()
        controller.wake()
    may_end.set()
    eventually(lambda: len(steps) > 1)
    controller.join(time.monotonic() + 30)
    controller.stop()

    assert len(steps) == 2


def test_a_wake_up_within_the_gap_is_served_when_that_ends():
    steps = []
    controller = ControlLoop("test", lambda: steps.append(time.monotonic()), rest=lambda: 3600, gap=0.3)
    began = time.monotonic()
    controller.start()
    eventually(lambda: steps)

    controller.perform()
    controller.wake()
    eventually(lambda: len(steps) == 2)
    controller.stop()

    assert steps[1] >= began + 0.3


def test_resting_loops_hold_no_threads_and_a_stuck_one_delays_no_other(monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 0.05)
    steps, may_go_on, before = [], threading.Event(), threading.active_count()
    stuck = [
        ControlLoop("stuck", lambda: may_go_on.wait() and None, lambda: 3600).start() for _ in range(100)
    ]
    timed = ControlLoop("timed", lambda: steps.append(1), lambda: 0.01).start()

    eventually(lambda: len(steps) > 3)
    may_go_on.set()
    eventually(lambda: threading.active_count() < before + 10)
    for loop in (timed, *stuck):
        loop.stop()


def test_an_executor_runs_no_more_calls_at_once_than_its_limit():
    executor, threads_seen, together = threads.ElasticExecutor("test", 3), set(), threading.Barrier(3)

    def call(number):
        threads_seen.add(threading.get_ident())
        together.wait(30)
        return 1 / number

    futures = [executor.submit(call, number) for number in range(9)]

    assert [each.result() for each in futures[1:]] == [1 / number for number in range(1, 9)]
    assert (type(futures[0].exception()), len(threads_seen)) == (ZeroDivisionError, 3)
    executor.close()


@pytest.fixture
def start_manager(pipeline, monkeypatch):
    # By the test's clock every member's mark is old, and retention would delete one before its member joins.
    monkeypatch.setattr(controller_groups.Retention, "step", lambda _: None)

    def start(name, sources):
        context = dataclasses.replace(pipeline.context, holder=name)
        membership = Membership(context, Profile(Role.WORKER, ("key",), "nexus"))
        membership.join()
        lease_manager = LeaseManager(context, membership, lambda: sources, EmbeddedHost(print))
        stack.callback(lease_manager.stop)
        lease_manager.beat()
        return lease_manager

    with ExitStack() as stack:
        yield start


def test_a_live_worker_whose_controller_is_stuck_is_unhealthy_and_hands_its_lease_on(
    pipeline, start_manager, monkeypatch
):
    may_go_on = threading.Event()
    monkeypatch.setattr(controller_groups.Scheduler, "step", lambda _: may_go_on.wait() and None)
    monkeypatch.setattr("nexus.workers.lease_manager.HANDOVER_SECONDS", 0)
    stuck, spare = start_manager("stuck", {}), start_manager("spare", {})
    assert health_of(stuck.loops, True, {}).stalled == []

    monkeypatch.setattr(control_loop, "STALL_SECONDS", 0.5)
    eventually(lambda: stuck.beat() or not stuck.loop(Controller.SCHEDULE, None))
    spare.beat()

    assert "schedule (dispatcher)" in health_of(stuck.loops, True, {}).stalled
    assert pipeline.database.read(leases.holders)["dispatcher"] == "spare"
    may_go_on.set()
    eventually(lambda: not health_of(stuck.loops, True, {}).stalled)


def test_a_shard_that_cannot_be_opened_keeps_no_other_lease_from_being_taken(pipeline, start_manager):
    def fail_to_open():
        raise OSError("read-only file system")

    pipeline.database.write(leases.release, [leases.Lease("shard local", 1)])
    lease_manager = start_manager(
        "one",
        {
            "broken": ShardSource("here", b"", fail_to_open),
            "local": ShardSource("here", b"", lambda: pipeline.shard),
        },
    )

    assert lease_manager.loop(Controller.LAUNCH, "local")


def test_a_shard_that_does_not_close_holds_up_no_heartbeat(pipeline, start_manager, monkeypatch):
    may_close = threading.Event()
    monkeypatch.setattr("nexus.workers.lease_manager.HANDOVER_SECONDS", 0.1)
    monkeypatch.setattr(pipeline.shard, "close", may_close.wait)
    pipeline.database.write(leases.release, [leases.Lease("shard local", 1)])
    sources = {"local": ShardSource("here", b"", lambda: pipeline.shard)}
    lease_manager = start_manager("one", sources)
    sources.clear()

    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(lease_manager.beat).result(30)
        finally:
            may_close.set()

    assert pipeline.database.read(leases.holders) == {"dispatcher": "one"}
    monkeypatch.undo()


def test_a_shard_with_live_runs_is_not_looked_for_in_another_place(pipeline, start_manager):
    run_id = pipeline.start()
    pipeline.database.write(leases.release, [leases.Lease("shard local", 1)])
    sources = {"local": ShardSource("elsewhere", b"", lambda: pipeline.shard)}

    lease_manager = start_manager("one", sources)
    assert (lease_manager.loop(Controller.SUPERVISE, "local"), pipeline.stages(run_id)) == (None, ["RUNNING"])

    sources["local"] = ShardSource("here", b"", lambda: pipeline.shard)
    lease_manager.beat()
    assert lease_manager.loop(Controller.SUPERVISE, "local")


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
