import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import redis as redis_client

from nexus.workers.celery.app import TASKS, make_app, queue_of
from tests.support.processes import eventually


@contextmanager
def published_tasks(redis):
    """The names of the Celery tasks that pass through Redis, once the block has ended."""
    names = []
    with redis_client.Redis.from_url(redis.url) as client, client.monitor() as monitor:
        yield names
        redis.call("ECHO", "end")
        while (command := monitor.next_command()["command"]) != "ECHO end":
            names += [task for task in TASKS.values() if command.startswith("LPUSH") and task in command]


def test_a_run_is_accepted_by_a_server_and_carried_through_by_celery_tasks(scaled, redis):
    server = scaled.server()
    run_id = server.submit("echo", {"n": 1})
    server.reason_mentions(run_id, "`nexus worker`")
    worker = scaled.worker("--local-shard", "one")
    assert json.loads(server.result(run_id)) == {"n": 1}
    eventually(lambda: worker.health["hearsNudges"])

    with published_tasks(redis) as tasks:
        held = server.submit("hold")
        server.started(held)
        server.cancel(held)
        eventually(lambda: not scaled.attempts_holding_capacity())

    # The worker's own controllers wake each other directly, so only the server's notifications are tasks.
    assert set(tasks) == {"nexus.schedule", "nexus.clean_up"}
    assert all(redis.call("TTL", key) != -1 for key in redis.call("KEYS", "nexus:*")), (
        "a key would stay for ever"
    )


def test_a_flood_of_submissions_leaves_few_messages_for_a_worker_that_takes_none(scaled, redis):
    server, worker = scaled.server(), scaled.worker("--local-shard", "one", "--local-slots", 1)
    server.started(server.submit("hold"))

    with worker.paused(), published_tasks(redis) as tasks:
        began = time.monotonic()
        for _ in range(200):
            server.submit("silent")
        seconds = time.monotonic() - began

    assert len(tasks) <= seconds / 2 + 3


def test_a_wait_on_one_server_is_ended_by_a_report_to_another(scaled, redis):
    waited_on, reported_to = scaled.server(), scaled.server()
    eventually(lambda: redis.call("PUBSUB", "NUMSUB", *redis.call("PUBSUB", "CHANNELS"))[1:] == [2])
    run_id = waited_on.submit("hold")
    (channel,) = redis.call("PUBSUB", "CHANNELS")

    with ThreadPoolExecutor() as pool:
        # The database still says BUFFERED, so only the channel can have ended this wait.
        waiting = pool.submit(waited_on.http.post, "/api/v1/runs/finished?wait=100", json={"ids": [run_id]})
        eventually(lambda: redis.call("PUBLISH", channel, f"another-server {run_id}") and waiting.done())
        assert waiting.result().json() == []

        with redis_client.Redis.from_url(redis.url) as client, closing(client.pubsub()) as listener:
            listener.subscribe(channel)
            listener.get_message(timeout=10)
            waiting = pool.submit(waited_on.get, run_id, wait=100)
            reported_to.http.post(f"/algorithm/v1/complete/hold/requests/{run_id}", json={"resultUri": "u"})
            assert listener.get_message(timeout=10)["data"].split()[1:] == [run_id.encode()]
        assert waiting.result()["stage"] == "COMPLETED"


def test_leases_spread_over_workers_and_are_handed_back_at_a_stop(scaled, control_plane, tmp_path):
    for name in "abc":
        control_plane.write_kubeconfig(tmp_path / f"shards/{name}.kubeconfig")
    server = scaled.server()
    first, second = (scaled.worker("--shards", tmp_path / "shards") for _ in range(2))
    eventually(lambda: (len(first.leases), len(second.leases)) == (2, 2))

    assert first.stop() == 0
    assert scaled.query("SELECT count(*) FROM members WHERE expires_at > extract(epoch FROM now())") == [(2,)]
    assert (
        len(scaled.query("SELECT DISTINCT holder FROM leases WHERE expires_at > extract(epoch FROM now())"))
        == 1
    )
    eventually(lambda: len(second.leases) == 4)
    eventually(lambda: [shard["state"] for shard in server.shards().values()] == ["ready"] * 3)

    assert second.stop() == 0
    assert "no running worker has it" in server.cli("shards").stdout
    assert "no running worker has it" in server.get(server.submit("silent"))["reason"]


def test_a_local_shards_worker_adopts_its_processes_after_a_kill_and_stores_their_logs(scaled):
    server, worker = scaled.server(), scaled.worker("--local-shard", "one")
    run_id = server.submit("hold")
    server.started(run_id)

    worker.stop(signal.SIGKILL)
    worker.start()
    failed = server.finished(server.submit("fatal"))

    assert server.get(run_id)["reason"] == "Running on shard one."
    assert (server.cli("logs", failed["id"]).stdout, failed["error"]["kind"]) == ("it broke\n", "fatal-exit")


def test_a_message_that_comes_late_and_many_times_launches_nothing_twice(scaled, launches):
    """A broker redelivers what outlasts its visibility timeout; here every message is replayed."""
    server, worker = scaled.server(), scaled.worker("--local-shard", "one", "--local-slots", 1)
    blocker = server.submit("hold")
    server.started(blocker)
    eventually(lambda: worker.health["hearsNudges"])
    delayed = [server.submit("mark") for _ in range(10)]
    ((installation, holder),) = scaled.query(
        "SELECT id, holder FROM installation, leases WHERE name = 'dispatcher'"
    )

    def replay_all():
        for task in TASKS.values():
            for shard in (None, "one"):
                app.send_task(task, [shard], queue=queue_of(installation, holder))

    with make_app(scaled.flags[-1]) as app:
        replay_all()
        server.cancel(blocker)
        eventually(lambda: replay_all() or all(server.get(run_id)["finished"] for run_id in delayed), 60)
        replay_all()

    assert launches() == sorted(delayed)


def test_the_controllers_that_follow_the_clock_need_no_task(scaled, redis):
    server, worker = (
        scaled.server(),
        scaled.worker("--local-shard", "one", "--retention-days", 1e-5, "--keep-jobs-seconds", 0),
    )
    eventually(lambda: worker.health["hearsNudges"])

    with published_tasks(redis) as tasks:
        # A run may be deleted between two samples, so there is always a fresh one.
        while not scaled.query("SELECT 1 FROM activity"):
            server.submit("silent")
            time.sleep(0.5)
        eventually(lambda: not server.runs())

    assert set(tasks) == {"nexus.schedule"}


def test_the_dispatcher_reaches_a_shard_of_another_worker_by_a_task(scaled, redis):
    server, dispatcher = scaled.server(), scaled.worker()
    launcher = scaled.worker("--local-shard", "one")
    eventually(lambda: (dispatcher.leases, launcher.leases) == ({"dispatcher"}, {"shard one"}))

    with published_tasks(redis) as tasks:
        server.started(server.submit("hold"))

    assert "nexus.launch_and_commit" in tasks
