"""The output of local runs: all of it is kept up to a limit, and it harms no other run."""

import pytest

from tests.support.disks import fill, small_disk
from tests.support.manifests import template, write_manifests
from tests.support.processes import eventually

AWAIT_GO = 'until [ -e "$NEXUS_RUN_ID.go" ]; do sleep 0.05; done'
HANGS = """python3 -c 'import time; print("working"); time.sleep(600)'"""
MANIFESTS = [
    template("chatty", "seq 1500000"),
    template("paused", f"seq 30000; {AWAIT_GO}; printf end"),
    template("hangs", HANGS),
    template(
        "buffered",
        'echo "[$PYTHONUNBUFFERED]"',
        runtimeEnvironment={"environmentVariables": [{"name": "PYTHONUNBUFFERED", "value": ""}]},
    ),
    template("too-long", "seq 200000"),
    template("endless", "echo first; yes 'and so on'"),
    template("exits", f"{AWAIT_GO}; seq 3000; echo last words; exit $(cat $NEXUS_RUN_ID.go)", fatal=[3]),
]


@pytest.fixture(scope="module", autouse=True)
def with_templates(server):
    write_manifests(server.folder / "templates", *MANIFESTS)
    eventually(lambda: {each["metadata"]["name"] for each in MANIFESTS} <= set(server.template_names()))


@pytest.fixture
def templates(tmp_path):
    return write_manifests(tmp_path / "templates", *MANIFESTS)


def counted_to(last):
    return "".join(f"{number}\n" for number in range(1, last + 1))


def test_a_long_log_is_whole_while_it_is_followed_and_afterwards(server):
    run_id = server.submit("chatty")

    followed = server.cli("logs", "-f", run_id)

    is_whole = [text == counted_to(1_500_000) for text in (followed.stdout, server.logs(run_id))]
    assert (followed.returncode, is_whole) == (0, [True, True])
    eventually(lambda: not (server.data / f"local/output/{run_id}.log").exists())


def test_a_log_can_be_read_while_its_run_goes_on(server):
    run_id = server.submit("paused")
    eventually(lambda: server.logs(run_id) == counted_to(30_000))

    (server.folder / f"templates/{run_id}.go").touch()

    server.finished(run_id)
    assert server.logs(run_id) == counted_to(30_000) + "end"


def test_what_python_prints_is_seen_at_once_unless_the_template_says_otherwise(server):
    hangs, buffered = server.submit("hangs"), server.submit("buffered")
    eventually(lambda: server.logs(hangs) == "working\n")

    server.cancel(hangs)

    assert (server.logs(hangs), server.logs(server.finished(buffered)["id"])) == ("working\n", "[]\n")


def test_beyond_the_limit_the_start_and_the_end_stay_and_the_gap_is_marked(start_server, templates):
    server = start_server("--max-log-size", "64KiB")

    log = server.logs(server.finished(server.submit("too-long"))["id"])

    start, _, rest = log.partition("[nexus: ")
    missing, end = int(rest.split()[0].replace(",", "")), rest.partition("]\n")[2]
    whole = counted_to(200_000)
    assert (whole.startswith(start), whole.endswith(end)) == (True, True)
    assert len(start) + missing + len(end) == len(whole)
    assert 48 << 10 < len(start) + len(end) <= 64 << 10


@pytest.mark.slow
def test_output_without_end_does_not_fill_a_small_disk(start_server, templates, tmp_path):
    with small_disk(tmp_path / "data"):
        server = start_server()
        endless = server.submit("endless")
        eventually(lambda: "left out" in server.logs(endless), 60)

        assert server.finished(server.submit("echo"))["stage"] == "COMPLETED"
        assert server.http.get("/readyz").is_success
        assert server.cancel(endless)["stage"] == "CANCELLED"
        assert server.logs(endless).startswith("first\nand so on\n")
        server.stop()


@pytest.mark.slow
def test_runs_that_exit_while_the_disk_is_full_keep_their_outcomes(start_server, templates, tmp_path):
    with small_disk(tmp_path / "data") as disk:
        server = start_server()
        codes = {server.started(server.submit("exits"))["id"]: code for code in "03"}
        fill(disk / "ballast")
        for run_id, code in codes.items():
            (templates / "draft").write_text(code)
            (templates / "draft").rename(templates / f"{run_id}.go")
        statuses = [disk / f"local/jobs/{run_id}/status.json" for run_id in codes]
        eventually(lambda: all('"ended": true' in each.read_text() for each in statuses))
        fill(disk / "more")

        assert "disk is full" in server.http.get("/readyz").text
        (disk / "ballast").unlink()

        succeeded, failed = map(server.finished, codes)
        assert (succeeded["stage"], failed["error"]["cause"]) == ("COMPLETED", "last words")
        assert server.logs(failed["id"]) == counted_to(3000) + "last words\n"
        assert server.http.get("/readyz").is_success
        server.stop()
