"""Files, checkpoints, reports and what comes after a sweep, on both hosts and both stores."""

import asyncio
import hashlib
import math
import os
import subprocess
from concurrent.futures import CancelledError, wait

import httpx2
import pandas
import psutil
import pytest

from nexus.client import AsyncClient, Client, File, Refused, RunFailed
from tests.functions.conftest import HERE, cli, work
from tests.support.nexus import bearer
from tests.support.processes import eventually


def files_of(server, run):
    return {
        (each["kind"], each["name"]): each
        for each in server.http.get(f"/api/v1/runs/{run.id}/files").json()["items"]
    }


def missing(server, *contents, **options):
    digests = [hashlib.sha256(each).hexdigest() for each in contents]
    return server.http.post("/api/v1/files/missing", json={"sha256": digests}, **options).json()["sha256"]


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "my notes.txt").write_text(f"hello {tmp_path.name}")
    return path


def test_a_file_goes_in_once_and_each_run_returns_its_own(nexus, server, text, tmp_path):
    first, second = nexus.map(work.shout, [{"text": File(text)}] * 2, env=HERE).results()

    assert (first["name"], first["inode"]) == ("my notes.txt", second["inode"])
    assert first["loud"].read_bytes() == text.read_bytes().upper()
    assert first["loud"].download(tmp_path).read_bytes() == text.read_bytes().upper()
    assert missing(server, text.read_bytes()) == []
    assert nexus.submit(work.shout, {"text": first["loud"]}, env=HERE).result()["name"] == "loud.txt"
    numbers = nexus.map(work.numbered, [{"n": n} for n in range(30)], env=HERE).results()
    assert [int(each.read_bytes()) for each in numbers] == list(range(30))


def test_files_with_one_name_are_all_kept_and_a_missing_one_fails_the_run(nexus, server, tmp_path):
    run = nexus.submit(work.namesakes, env=HERE)

    found = [(each.name, each.read_bytes()) for each in run.result()]
    assert found == [("plot.png", b"a"), ("plot-2.png", b"b"), ("plot.png", b"a"), ("deep/nothing", b"")]
    assert cli(server, "files", run.id[:8]).stdout.count("output") == 3
    (tmp_path / "plot.png").write_text("mine")
    assert "exists, so nothing was saved" in cli(server, "download", run.id, cwd=tmp_path).stderr
    assert cli(server, "download", run.id, "--to", tmp_path / "out").returncode == 0
    assert [(tmp_path / name).read_text() for name in ("plot.png", "out/plot-2.png", "out/deep/nothing")] == [
        "mine",
        "b",
        "",
    ]
    with pytest.raises(RunFailed, match=r"cannot be stored: .*never-written\.txt"):
        nexus.submit(work.absent_file, env=HERE).result()
    with pytest.raises(Refused, match=r"`parameters.text` cannot be sent: .*No such file"):
        nexus.submit(work.shout, {"text": File(tmp_path / "typo")}, env=HERE)


def test_a_run_that_writes_to_its_input_does_not_spoil_it_for_the_next(nexus, text):
    seen = [nexus.submit(work.spoil, {"text": File(text)}, env=HERE).result() for _ in range(3)]

    assert seen == [text.read_text()] * 3


def test_a_run_finds_nothing_of_the_run_before_it(nexus):
    assert [nexus.submit(work.litter, env=HERE).result() for _ in range(3)] == [[False, "shipped\n", 0]] * 3


def test_workers_that_outlive_a_run_report_for_the_next(nexus):
    for _ in range(2):
        assert sorted(each["n"] for each in nexus.submit(work.from_workers, env=HERE).reports()) == [
            0,
            1,
            2,
            3,
        ]


def test_a_temporary_file_is_returned_whole_and_a_rewritten_one_is_refused(nexus):
    assert nexus.submit(work.temporary, env=HERE).result().read_bytes() == b"unflushed"
    assert (
        "Give each its own path"
        in nexus.submit(work.temporary, {"rewrite": True}, env=HERE).wait().error.cause
    )


def test_runs_that_share_a_folder_and_return_the_same_path_are_stopped(nexus):
    outcomes = nexus.map("racing", [{"n": n} for n in range(80)]).results(return_exceptions=True)

    assert "may have the other's file" in "".join(map(str, outcomes))


def test_a_large_file_passes_through_the_server_in_bounded_memory(nexus, server, tmp_path):
    with (path := tmp_path / "large.bin").open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(5))
        file.truncate(300 << 20)
    before = psutil.Process(server.process.pid).memory_info().rss

    run = nexus.submit(work.copy, {"data": File(path)}, env=HERE)

    assert run.result()["copy"].download(tmp_path / "back").stat().st_size == 300 << 20
    with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
        peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    assert peak - before < 150 << 20
    assert run.info().peak_memory_bytes < 150 << 20
    link = files_of(server, run)["output", "copy.bin"]["uri"]
    assert len(httpx2.get(link, headers={"Range": f"bytes={(300 << 20) - 7}-"}, trust_env=False).content) == 7
    run.delete()


def test_knowing_a_digest_gives_no_right_to_the_file(nexus, server, text):
    (run := nexus.submit(work.shout, {"text": File(text)}, env=HERE)).result()
    digest = files_of(server, run)["input", text.name]["sha256"]
    token = server.new_token("outsider", "--algorithm", "shell")
    outsider, reference = {"headers": bearer(token)}, {"$file": f"sha256:{digest}/in.txt"}

    with Client(server.url, token) as other:
        with pytest.raises(Refused, match=r"in\.txt is not among those that you have uploaded"):
            other.submit("shell", {"text": reference})
        own = other.submit("shell")
        assert missing(server, text.read_bytes(), **outsider) == [digest]
        assert server.http.get(f"/api/v1/runs/{run.id}/files/{digest}", **outsider).status_code == 403
        assert server.http.get(f"/api/v1/runs/{own.id}/files/{digest}", **outsider).status_code == 404
        assert (
            "do not have the SHA-256"
            in server.http.put(f"/api/v1/files/{digest}", content=b"x", **outsider).text
        )
        big = server.http.put(f"/api/v1/files/{digest}", content=bytes(12 << 20), **outsider)
        assert (big.status_code, missing(server, text.read_bytes(), **outsider)) == (400, [digest])
        assert other.submit("shell", {"text": File(text, "in.txt")}).wait().stage == "COMPLETED"
    with pytest.raises(Refused, match="cannot name a file"):
        nexus.submit("shell", {"text": {"$file": f"sha256:{digest}/../up"}})


def test_a_file_is_deleted_with_its_last_run(nexus, server, text):
    first, second = sweep = nexus.map(work.shout, [{"text": File(text)}] * 2, env=HERE)
    loud = sweep.results()[1]["loud"]

    first.delete()
    assert loud.read_bytes() == text.read_bytes().upper()
    second.delete()

    assert len(missing(server, text.read_bytes(), text.read_bytes().upper())) == 2
    search = ["grep", "-rqsF", text.read_text(), server.data / "objects"]
    eventually(lambda: subprocess.run(search).returncode)


def test_any_language_has_files_checkpoints_and_reports(nexus, server, text):
    run = nexus.run(
        cli(
            server, "submit", "shell", "--attach", f"text={text.rename(text.with_name('in.txt'))}"
        ).stdout.strip()
    )

    assert run.result().endswith("plots/first.png.state")
    assert run.files()["out/loud.txt"].read_bytes().startswith(b"HELLO")
    assert list(run.reports()) == [{"progress": 0.5}]
    assert eventually(lambda: run.info().peak_memory_bytes) > 1 << 20


def test_a_job_gets_its_templates_code_and_returns_a_file(nexus, text):
    run = nexus.submit("own-job", {"text": File(text)})

    assert run.result()["out"].read_bytes() == text.read_bytes() + b"first"
    assert (run.info().reported, bool(run.info().code.sha256), run.info().cpu_seconds > 0) == (
        {"progress": 1},
        True,
        True,
    )


@pytest.mark.parametrize("as_file", [False, True])
def test_a_checkpoint_survives_a_lost_runner_and_a_retry(nexus, server, as_file):
    killed = nexus.submit(work.resume, {"die_at": 2, "as_file": as_file}, env=HERE)
    assert killed.result() == 2
    failed = nexus.submit(work.resume, {"fail_at": 3, "as_file": as_file}, env=HERE)

    assert (failed.wait().stage, failed.wait().error.cause) == ("FAILED", "step 3 diverged")
    assert (again := failed.retry()).result() == 3
    assert [kind for kind, _ in files_of(server, again)] == ["checkpoint", "code"]
    assert again.retry().wait().error.cause == "step 3 diverged"  # A run that completed starts afresh.


def test_reports_arrive_while_the_run_goes_on(nexus, server, tmp_path):
    run = nexus.submit(work.train, {"steps": 4, "gate": tmp_path / "go"}, env=HERE)
    reports = run.reports()

    assert [next(reports)["step"] for _ in range(4)] == [0, 1, 2, 3]
    assert len(list(run.reports(follow=False))) == 4
    assert "Progress   100%\nReported   loss = 0.25\n" in cli(server, "get", run.id).stdout
    (tmp_path / "go").touch()
    (last,) = reports
    assert math.isnan(last["loss"])
    assert run.wait().reported == {"progress": 1, "loss": "NaN", "step": 3, "note": "<b>done</b>"}


def test_many_reports_are_thinned_out_and_the_latest_stay(nexus):
    (run := nexus.submit(work.train, {"steps": 15_000}, env=HERE)).result()

    steps = [each["step"] for each in run.reports() if "step" in each]

    assert steps == [*range(0, 14_001, 2), *range(14_001, 15_000)]


def test_each_run_has_its_own_cpu_time_and_peak_memory(nexus):
    large = nexus.submit(work.use, {"megabytes": 200, "seconds": 0.3}, env=HERE).wait()
    small = nexus.submit(work.use, env=HERE).wait()

    assert large.peak_memory_bytes > 200 << 20 > 2 * small.peak_memory_bytes > 0
    assert large.cpu_seconds > 0.3 > 3 * small.cpu_seconds


def test_the_stack_of_a_function_that_hangs_is_shown(nexus, server):
    run = nexus.submit(work.hang, env=HERE)
    next(run.logs())

    shown = cli(server, "stack", run.id).stdout.splitlines()

    assert [line.split()[-1] for line in shown[1:]] == ["_deep_inside", "hang"]
    assert shown[1].startswith('  File "work.py", line')
    assert run.cancel().stage == "CANCELLED"
    assert "not of a Python function" in cli(server, "stack", nexus.submit("plain-job").id).stderr


def test_a_run_comes_after_a_sweep_of_any_size(nexus):
    sweep = nexus.map(work.square, ({"x": x} for x in range(10_500)), env=HERE)

    result = nexus.submit(work.total, after=sweep, env=HERE).result()

    assert result == {
        "sum": sum(x * x for x in range(10_500)),
        "count": 10_500,
        "ends": [0, 10_499**2],
        "lazy": True,
    }
    with pytest.raises(Refused, match="comes after its sweep"):
        sweep[0].delete()


def test_after_follows_a_sweeps_retries_or_goes_on_despite_its_failures(nexus, server, tmp_path):
    sweep = nexus.map(work.flaky, [{"x": x, "marks": tmp_path} for x in range(3)], env=HERE)
    follower = nexus.submit(work.gather, after=sweep, env=HERE)
    assert sweep[1].wait().stage == "FAILED"
    assert follower.info().reason == f"Waiting for every row of sweep {sweep.id} to finish."
    sweep.retry()
    (tmp_path / "go").touch()
    assert follower.result() == [3, [0, 1, 2]]

    broken = nexus.map(work.square, [{"x": 2}, {"x": -1}, {"x": 3}], env=HERE)
    with_file, empty = nexus.submit(work.numbered, {"n": 7}, env=HERE), nexus.map(work.square, [], env=HERE)
    assert "some rows did not succeed" in nexus.submit(work.gather, after=broken, env=HERE).wait().error.cause
    anyway = nexus.submit(work.gather, after=[with_file, empty, broken], despite_failures=True, env=HERE)
    assert anyway.result() == anyway.retry().result() == [3, ["7", 4, 9]]


def test_a_sweep_is_reopened_and_read_into_pandas(nexus):
    sweep = nexus.sweep(nexus.map(work.square, pandas.DataFrame({"x": [2, -1, 3]}), env=HERE).id[:13])

    table = sweep.to_pandas()

    assert list(table.columns) == ["x", "result", "stage", "error", "id"]
    assert table.dropna(subset="result")[["x", "result"]].values.tolist() == [[2, 4], [3, 9]]
    assert table["error"][1] == "ValueError: -1 is negative"
    assert [type(each) for each in sweep.results(return_exceptions=True)] == [int, RunFailed, int]
    assert nexus.submit(work.table, {"rows": 1}, env=HERE).result() == [
        [{"index": 2020, "value": 1.5}],
        [{"value": 1.5, "value.sum": 1.5}],
        {"2020": 1},
    ]


def test_the_executor_pickles_arguments_values_and_exceptions(nexus, text):
    with nexus.executor(HERE) as executor:
        assert list(executor.map(pow, range(50), [2] * 50)) == [n * n for n in range(50)]
        assert executor.submit(lambda data: {1j: data[::-1]}, b"ab" * 10**6).result() == {1j: b"ba" * 10**6}
        assert executor.submit(work.shout, text=File(text)).result()["loud"].read_bytes().startswith(b"HELLO")
        with pytest.raises(ValueError, match="-1 is negative") as raised:
            executor.submit(work.square, -1).result()
        assert 'File "work.py"' in str(raised.value.__cause__)
        assert "signal 6" in str(executor.submit(os.abort).exception())
        assert "No such file" in str(executor.submit(work.shout, File("absent")).exception())
        hanging = executor.submit(work.hang)
        eventually(lambda: any(each.holding for pool in nexus.pools() for each in pool.runners))
        assert hanging.cancel()
        assert wait([hanging]).done == {hanging}
        with pytest.raises(CancelledError):
            hanging.result()

    eventually(lambda: not any(each.holding for pool in nexus.pools() for each in pool.runners))
    with pytest.raises(RuntimeError):
        executor.submit(pow, 1, 1)


def test_the_asyncio_client_does_the_same(server, text):
    async def use():
        async with AsyncClient(server.url, server.token) as nexus:
            sweep = await nexus.map(work.shout, [{"text": File(text)}], env=HERE)
            run = await nexus.submit(work.train, {"steps": 2}, env=HERE)
            table = await (await nexus.sweep(sweep.id)).to_pandas()
            return table["loud"][0], list(await sweep[0].files()), [each async for each in run.reports()]

    loud, names, reports = asyncio.run(use())

    assert (loud.read_bytes(), names, len(reports)) == (text.read_bytes().upper(), ["loud.txt"], 3)
