"""Measures what a data scientist waits for: a batch, a list, many waiters, and the command's start."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import psycopg

from benchmarks.support.databases import KINDS, Databases, folder_on_disk
from benchmarks.support.dispatcher import Dispatcher
from benchmarks.support.load import BODY, CONNECTIONS, SLEEPER, apply_load
from benchmarks.support.measuring import timed
from tests.support.manifests import write_manifests
from tests.support.nexus import NEXUS, Server, clean_environment

BATCH = 10_000
WAITERS = 1000
WATCH_SECONDS = 20
STATISTICS_LAG_SECONDS = 11  # An idle connection reports its counts within 10 s.
LISTS = {
    "newest page": "",
    "page of failures": "stage=FAILED&stage=DEADLINE_EXCEEDED",
    "old page": "cursor=5000",
    "tag": "tag=tag-77",
    "tag and stage": "tag=tag-77&stage=COMPLETED&algorithm=bench",
    "page of a sweep": "sweep=sweep-0",
}


def in_turns(turn_count: int, *actions: Callable[[], object]) -> list[float]:
    """Time the actions in turns, and return the median of each in milliseconds."""
    turns = [[timed(action) for action in actions] for _ in range(turn_count)]
    return [statistics.median(times) * 1000 for times in zip(*turns, strict=True)]


@contextmanager
def serving(databases: Databases, stored: int = 0) -> Iterator[tuple[Any, str]]:
    with folder_on_disk() as folder:
        url = databases.new_url()
        if stored:
            filler = Dispatcher(url, folder)
            with closing(filler.database):
                filler.add_finished_runs(stored)
        templates = write_manifests(folder / "templates", *SLEEPER)
        flags = "--templates", templates, "--database-url", url, "--auth"
        with Server(folder, *flags, program=NEXUS) as server:
            server.token = server.sign_in()
            yield server, url


def batches(databases: Databases, turn_count: int) -> None:
    run = {"algorithm": "sleeper", "parameters": json.loads(BODY)["algorithmParameters"]}
    one, many = json.dumps(run), json.dumps({"runs": [run] * BATCH})
    with serving(databases) as (server, _):

        def post(path: str, body: str) -> None:
            server.http.post(f"/api/v1/{path}", content=body).raise_for_status()

        turns = []
        for _ in range(turn_count):
            batch = timed(partial(post, "runs/batch", many))
            in_a_row = sum(timed(partial(post, "runs", one)) for _ in range(BATCH // 10)) * 10
            load = apply_load(f"{server.url}/algorithm/v1/run/sleeper", server.token, 3, server.folder)
            turns.append((batch, in_a_row, BATCH / load.per_second))
    batch, in_a_row, at_once = map(statistics.median, zip(*turns, strict=True))
    print(f"  batch of {BATCH:,}: {batch:.2f} s; target: at most 0.33 of singles")
    print(f"    one after another   {in_a_row:5.2f} s, ratio {batch / in_a_row:.2f}")
    print(f"    {CONNECTIONS} connections      {at_once:5.2f} s, ratio {batch / at_once:.2f}")


def lists(databases: Databases, many: int) -> None:
    def page(server: Any, query: str) -> None:
        if not server.http.get(f"/api/v1/runs?{query}").json()["items"]:
            sys.exit(f"'{query}' finds nothing, so its time would mean nothing.")

    with serving(databases, BATCH) as (small, _), serving(databases, many) as (large, _):
        print(f"  lists among {BATCH:,} and {many:,} runs; target: a ratio of at most 2")
        for name, query in LISTS.items():
            few, lots = in_turns(101, partial(page, small, query), partial(page, large, query))
            print(f"    {name:<19}{few:6.1f} ms {lots:6.1f} ms, ratio {lots / few:.2f}")


def waiters(databases: Databases) -> None:
    with serving(databases) as (server, url), psycopg.connect(url, autocommit=True) as connection:

        def transactions() -> int:
            query = (
                "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = current_database()"
            )
            return int(connection.execute(query).fetchall()[0][0])

        def rate(path: str, run_ids: list[str]) -> float:
            with ExitStack() as stack:
                sockets = [stack.enter_context(server.connect()) for _ in run_ids]
                for run_id, client in zip(run_ids, sockets, strict=True):
                    request = f"GET /api/v1/runs/{run_id}{path} HTTP/1.1\r\nHost: localhost\r\n"
                    request += f"Authorization: Bearer {server.token}\r\n\r\n"
                    client.sendall(request.encode())
                time.sleep(2 * STATISTICS_LAG_SECONDS)
                before = transactions()
                time.sleep(WATCH_SECONDS)
                per_second = (transactions() - before) / WATCH_SECONDS
                answers = Counter(client.recv(12).decode() for client in sockets)
                if set(answers) != {"HTTP/1.1 200"}:
                    sys.exit(f"Some clients were refused, so the figures would mean nothing: {answers}")
                return per_second

        _, run_ids = server.sweep("sleeper", [{}] * WAITERS)
        print(f"  database transactions a second, with 1 and {WAITERS:,} clients; target: no growth")
        for name, path in (("?wait", "?wait=50"), ("event streams", "/events?duration=50")):
            one, many = rate(path, run_ids[:1]), rate(path, run_ids)
            print(f"    {name:<19}{one:6.1f} {many:6.1f}, ratio {many / one:.2f}")


def starts(databases: Databases) -> None:
    with serving(databases) as (server, _):
        variables = clean_environment(NEXUS_URL=server.url, NEXUS_TOKEN=server.token)
        commands = (
            [NEXUS, "get", server.submit("sleeper")],
            [sys.executable, "-c", "import nexus.server.serve"],
        )
        call = partial(subprocess.run, env=variables, check=True, capture_output=True)
        get, server_import = in_turns(11, *(partial(call, command) for command in commands))
    print(f"`nexus get`, to its exit, {get:.0f} ms; importing the server {server_import:.0f} ms; ", end="")
    print(f"ratio {get / server_import:.2f}; target: at most 0.5")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    figures = ["batches", "lists", "waiters", "starts"]
    parser.add_argument("--figure", choices=figures, action="append")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--stored", type=int, default=1_000_000)
    arguments = parser.parse_args()
    wanted = arguments.figure or figures
    for kind in KINDS:
        print(kind)
        with Databases(kind) as databases:
            if "batches" in wanted:
                batches(databases, arguments.turns)
            if "lists" in wanted:
                lists(databases, arguments.stored)
            if "waiters" in wanted and kind == "postgresql":
                waiters(databases)
            if "starts" in wanted and kind == "sqlite":
                starts(databases)


if __name__ == "__main__":
    main()
