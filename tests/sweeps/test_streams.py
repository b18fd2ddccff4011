import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from nexus.service.reading import feed as feeds
from nexus.store.queries import history
from tests.support.manifests import template, write_manifests
from tests.support.processes import eventually
from tests.support.receiver import receiver

SEQUENCE = "".join(f"{n}\n" for n in range(1, 3001))


def test_a_runs_events_are_its_history_wherever_the_stream_is_cut(server):
    run_id = server.submit("hold")
    server.started(run_id)
    path = f"runs/{run_id}/events"
    stream = server.events(path)
    events = list(islice(stream, 4))
    server.cancel(run_id)

    *events, end = [*events, *stream]

    assert ([each.json()["message"] for each in events], end.event) == (server.messages(run_id), "end")
    for index, event in enumerate(events[:-1]):
        assert list(server.events(path, event.id)) == [*events[index + 1 :], end]
    assert server.http.get(f"/api/v1/{path}", headers={"Last-Event-ID": end.id}).status_code == 204
    assert server.http.get(f"/api/v1/{path}", headers={"Last-Event-ID": "x"}).status_code == 400


def test_a_filters_events_have_no_gap_or_repeat_across_reconnections_under_concurrent_writes(server, tag):
    with server.http.sse("/api/v1/events", params={"duration": 0}) as source:
        position, seen = next(iter(source)).id, []

    def read_a_few():
        nonlocal position
        for event in islice(server.events("events", position, tag=tag, duration=0.3), 17):
            seen.append((event.json()["run"], event.json()["message"]))
            position = event.id
        return sum("exited" in message for _, message in seen) == 30

    with ThreadPoolExecutor(6) as pool:
        submitted = pool.map(lambda n: server.submit("silent", tag=tag if n % 4 else "other"), range(40))
        eventually(read_a_few, 60)

    wanted = [run_id for n, run_id in enumerate(submitted) if n % 4]
    assert sorted(seen) == sorted(
        (run_id, message) for run_id in wanted for message in server.messages(run_id)
    )


def test_followers_share_one_reader_and_a_slow_one_catches_up_from_the_database(pipeline, monkeypatch):
    reads, after = [], history.after
    monkeypatch.setattr(history, "after", lambda *arguments: reads.append(1) or after(*arguments))
    monkeypatch.setattr(feeds, "REMEMBERED", 3)

    async def follow():
        feed = feeds.Feed(pipeline.database)
        start = await feed.head()
        await feed.after(start, bool, 0)
        followers = [asyncio.create_task(feed.after(start, bool, 60)) for _ in range(500)]
        run_ids = [await pipeline.submitting()]
        assert {events[0].run_id for events, _ in await asyncio.gather(*followers)} == set(run_ids)
        assert len(reads) < 200
        run_ids += [await pipeline.submitting() for _ in range(9)]
        await feed.after(start, lambda event: event.run_id == run_ids[-1], 60)
        seen, cursor = [], start
        while len(seen) < 10:
            events, cursor = await feed.after(cursor, bool, 60)
            seen += events
        feed.close()
        assert [event.run_id for event in seen] == run_ids

    asyncio.run(follow())


def test_a_log_is_followed_as_it_is_written_resumed_without_repeats_and_then_served_from_its_tail(server):
    run_id = server.submit("talker")
    path = f"runs/{run_id}/logs"

    first = next(server.events(path, follow=True))
    assert (first.json(), server.get(run_id)["finished"]) == ("one \x1b[2J [redacted]\n", False)
    rest = server.events(path, first.id, follow=True)
    (server.folder / f"templates/{run_id}.go").touch()

    assert "".join(event.json() for event in rest if event.event != "end") == f"{SEQUENCE}last"
    assert server.cli("logs", "-f", run_id).stdout == f"one  [redacted]\n{SEQUENCE}last"


def test_a_follower_who_was_there_first_gets_all_of_a_run_that_is_over_in_a_moment(server):
    blocker = server.submit("hold")
    run_id = server.submit("loud", after=[blocker])

    with server.http.sse(f"/api/v1/runs/{run_id}/logs", params={"follow": True}) as source:
        server.http.put(server.variables_of(blocker)["NEXUS_RESULT_URL"], content=b"1")
        output = "".join(event.json() for event in source if event.data and event.event != "end")

    assert output.split() == [str(n) for n in range(1, 20_001)]


def test_logs_events_and_webhooks_cross_from_a_worker_to_a_server(scaled, tmp_path):
    write_manifests(
        scaled.templates, template("talker", "echo early; until [ -e go ]; do sleep 0.05; done; echo late")
    )
    with receiver() as hooks:
        flags = ["--webhook-prefixes", hooks.prefix]
        server, _ = scaled.server(*flags), scaled.worker(*flags, "--local-shard", "here")
        first = server.submit("talker", webhook=f"{hooks.prefix}/a?key=hunter2")
        second = server.submit("talker", after=[first])
        log = server.events(f"runs/{first}/logs", follow=True)
        assert next(log).json() == "early\n"
        hooks.statuses.append(503)
        (scaled.templates / "go").touch()

        assert [event.json() for event in log] == ["late\n", {}]
        assert list(server.events(f"runs/{second}/events"))[-2].json()["stage"] == "COMPLETED"
        eventually(lambda: "was delivered" in server.messages(first)[-1])

    _, (_, secret) = (line.split() for line in server.cli("webhooks").stdout.splitlines())
    assert [(call.data["id"], call.is_signed_with(secret)) for call in hooks.calls] == [(first, True)] * 2
    assert "hunter2" not in "".join(path.read_text() for path in tmp_path.glob("*.log")) + str(
        server.get(first)
    )
