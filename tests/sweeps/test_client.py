import asyncio
import inspect
import sys
from datetime import datetime, timedelta

import httpx2
import pytest

from nexus import client
from nexus.client import AsyncClient, Client, Refused, RunFailed, Unavailable
from tests.support.processes import free_ports
from tests.support.programs import run


def test_results_failures_timeouts_and_cancels(nexus):
    held, failed = nexus.submit("hold"), nexus.submit("fatal")

    assert nexus.submit("echo", {"big": 2**70}).result() == {"big": 2**70}
    assert nexus.submit("silent").result() is None
    with pytest.raises(RunFailed, match="it broke"):
        failed.result()
    with pytest.raises(TimeoutError, match="Running on shard local"):
        held.result(timeout=0.1)
    with pytest.raises(Refused, match='"n" is a required property'):
        nexus.submit("square")
    assert "".join(failed.logs()) == "it broke\n"
    assert failed.retry().wait().retry_of == failed.id
    assert held.cancel("enough").stage == "CANCELLED"


def test_map_keeps_the_order_and_as_completed_does_not_wait_for_the_slow(nexus, tmp_path):
    sweep = nexus.map("square", ({"n": n, "code": str(tmp_path / "ok")} for n in (5, 3, 1)), max_parallel=2)
    held = nexus.submit("hold")

    ending = nexus.as_completed([held, *sweep], timeout=60)
    assert {next(ending) for _ in sweep} == set(sweep)
    held.cancel()
    assert list(ending) == [held]
    with pytest.raises(RunFailed, match="3 is unlucky"):
        sweep.results()
    assert sweep[1].retry().wait().stage == "FAILED"
    (tmp_path / "ok").touch()
    assert (len(sweep.retry()), sweep.results()) == (1, [{"square": 25}, {"square": 9}, {"square": 1}])
    with pytest.raises(Refused) as refusal:
        nexus.map("square", [{"n": 1}, {"n": "x"}])
    assert list(refusal.value.errors) == [1]


def test_a_run_is_given_the_results_that_it_came_after(nexus):
    start = datetime.now().astimezone() + timedelta(seconds=1)
    squares = nexus.map("square", [{"n": 1}, {"n": 2}], not_before=start)

    assert nexus.submit("total", after=squares).result() == 5
    assert nexus.submit("total", after=squares[1].id).result() == 4
    assert datetime.fromisoformat(squares[0].wait().finished_at) > start


def test_a_memoized_result_is_served_for_the_run_that_reuses_it(nexus, server, tag):
    first = nexus.submit("unique", {"a": tag, "b": 1})
    assert first.result() == first.id

    second, fresh = (nexus.submit("unique", {"b": 1, "a": tag}, memoize=wish) for wish in (True, False))

    assert (second.info().stage, second.result(), fresh.result()) == ("COMPLETED", first.id, fresh.id)
    assert server.http.get(second.info().result_uri).json() == first.id


def test_an_algorithm_that_is_retried_gets_the_children_that_it_had(nexus, server):
    parent = nexus.submit("parent")

    assert parent.result() == [{"square": 4}, {"square": 4}, {"square": 16}]
    assert (server.folder / "templates" / parent.id).exists()
    assert [run["spawnedBy"] for run in server.runs(parent=parent.id)] == [parent.id] * 3


def test_a_submission_whose_answer_is_lost_makes_one_run(server, tag, monkeypatch):
    send, lost = httpx2.Client.send, set()

    def lose_each_first_answer(http, request, **options):
        response = send(http, request, **options)
        if request.content not in lost:
            lost.add(request.content)
            raise httpx2.ReadError("reset")
        return response

    with Client(server.url) as nexus, monkeypatch.context() as patch:
        patch.setattr(httpx2.Client, "send", lose_each_first_answer)
        made = [nexus.submit("silent", tag=tag), *nexus.map("silent", [{}, {}], tag=tag)]

    assert [run["id"] for run in server.runs(tag=tag)] == [run.id for run in reversed(made)]


def test_the_async_client_does_the_same(server):
    async def use():
        async with AsyncClient(server.url) as nexus:
            sweep, held = await nexus.map("square", [{"n": 2}, {"n": 4}]), await nexus.submit("hold")
            failed = await nexus.submit("fatal")
            assert await sweep.results() == [{"square": 4}, {"square": 16}]
            assert [text async for text in failed.logs()] == ["it broke\n"]
            assert (await held.cancel()).stage == "CANCELLED"
            assert {run async for run in nexus.as_completed([held, failed])} == {held, failed}
            with pytest.raises(RunFailed):
                await (await failed.retry()).result()

    asyncio.run(use())


@pytest.mark.parametrize("name", ["Client", "Run", "Sweep"])
def test_both_clients_have_the_same_methods(name):
    def methods(kind):
        return {
            name: list(inspect.signature(getattr(kind, name)).parameters)
            for name in vars(kind)
            if name[0] != "_" and name != "executor"
        }

    assert methods(getattr(client, name)) == methods(getattr(client, f"Async{name}"))


def test_patience_ends():
    with Client(f"127.0.0.1:{free_ports(1)[0]}", patience=0.3) as nexus, pytest.raises(Unavailable):
        nexus.submit("echo")


def test_neither_the_client_nor_its_commands_import_the_server():
    modules = "nexus.client, nexus.cli.main, nexus.cli.user.runs, nexus.cli.user.submitting.submit"
    imports = f"import sys, {modules}; print(*sys.modules)"

    assert {"pydantic", "sqlalchemy", "fastapi", "kubernetes"}.isdisjoint(
        run(sys.executable, "-c", imports).split()
    )


def test_a_server_starts_without_numpy():
    imports = "import sys, nexus.server.serve, nexus.server.worker; print(*sys.modules)"

    assert "numpy" not in run(sys.executable, "-c", imports).split()
