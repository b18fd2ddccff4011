"""Preemption, requeueing and gangs on a local shard of two slots, for Jobs and for runs on runners."""

import pytest

from tests.support.processes import eventually


def cli(server, *arguments):
    return server.cli(*arguments, "--token", server.token)


def ready(server, algorithm, **fields):
    run_id = server.submit(algorithm, **fields)
    eventually(lambda: "ready" in server.logs(run_id))
    return run_id


@pytest.mark.parametrize("algorithm", ["patient", "resumable"])
def test_the_youngest_run_saves_its_work_gives_way_and_goes_on_without_a_retry(server, nexus, algorithm):
    older, younger = ready(server, algorithm), ready(server, algorithm)

    urgent = server.submit("urgent", priority=5)

    assert server.finished(urgent)["stage"] == "COMPLETED"
    assert int(server.result(younger)) == 42
    first, second = server.get(younger)["attempts"]
    assert (first["preemptedFor"], second["preemptedFor"]) == (urgent, None)
    assert first["endedAt"] <= server.get(urgent)["startedAt"]
    assert f"It preempted run {younger}." in server.messages(urgent)
    assert any(urgent in line and "higher priority" in line for line in server.messages(younger))
    assert (server.get(older)["stage"], server.get(older)["attempt"]) == ("RUNNING", 1)

    done = cli(server, "requeue", older, "--reason", "a trial")
    assert "is stopping" in done.stdout, done.stderr
    assert int(server.result(older)) == 42
    assert any("requeued" in line and "a trial" in line for line in server.messages(older))
    assert "has ended COMPLETED" in cli(server, "requeue", older).stderr


def test_a_runner_takes_a_higher_priority_when_its_pool_may_not_grow(server, nexus):
    older, younger = ready(server, "resumable"), ready(server, "resumable")

    urgent = ready(server, "resumable", priority=5)

    stopped = [each for each in (older, younger) if server.get(each)["attempts"][0]["preemptedFor"] == urgent]
    assert len(stopped) == 1
    for each in {older, younger, urgent} - set(stopped):
        nexus.run(each).requeue()
    assert [int(server.result(each)) for each in (older, younger, urgent)] == [42] * 3


def test_a_gang_preempts_for_its_guarantee_and_restarts_whole_when_a_member_fails(server):
    victims = [ready(server, "patient") for _ in range(2)]

    gang = server.submit("trainer", queue="guaranteed")

    assert int(server.result(gang)) == 0, "only rank 0 reports"
    assert any("rank 1 exited with code 7" in line for line in server.messages(gang))
    lines = {f"[rank {rank}] attempt {attempt}" for rank in (0, 1) for attempt in (1, 2)}
    eventually(lambda: lines <= set(server.logs(gang).splitlines()))
    assert [int(server.result(each)) for each in victims] == [42, 42]
    assert any("guarantee" in line for line in server.messages(victims[0]))


def test_a_drain_can_requeue_the_preemptible_runs(server):
    victims = [ready(server, "patient"), ready(server, "resumable")]

    done = cli(server, "drain", "local", "--requeue", "--wait")
    waiting = [server.get(each) for each in victims]
    cli(server, "uncordon", "local")

    assert "is empty" in done.stdout, done.stderr
    assert [(each["finished"], each["attempt"]) for each in waiting] == [(False, 1)] * 2
    assert [int(server.result(each)) for each in victims] == [42, 42]
