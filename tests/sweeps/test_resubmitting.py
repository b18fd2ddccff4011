"""What a process that is started again submits is not submitted twice, and two requests never become one."""

import pytest

from nexus.client import Client, Refused
from tests.support.manifests import write_manifests
from tests.support.processes import eventually
from tests.sweeps.conftest import python

PARENT = """
import datetime, multiprocessing, os, subprocess, sys

def submit():
    later = datetime.datetime.now() + datetime.timedelta(milliseconds=10)
    Client().submit("silent", {"letters": set("abcdefgh")}, tag=parameters["tag"], not_before=later)

def command(*flags):
    program = [sys.executable, "-m", "nexus", "submit", "silent", "--tag", parameters["tag"]]
    subprocess.run([*program, *flags], input=b'{"row": 1}', check=True)

workers = [multiprocessing.get_context("fork").Process(target=submit) for _ in range(2)]
[worker.start() for worker in workers]
[worker.join() for worker in workers]
Client().map("silent", [{}], tag=parameters["tag"], not_before=datetime.datetime.now()).results()
command("--not-before", "1s")
command("--each", "-", "--wait")
if not os.path.exists(run.id):
    open(run.id, "w").close()
    sys.exit(1)
run.set_result("done")
"""


def test_a_retried_algorithm_submits_each_run_once_from_any_of_its_processes(server, tag):
    write_manifests(server.folder / "templates", python("resubmitter", PARENT, retries=1))
    eventually(lambda: "resubmitter" in server.template_names())

    with Client(server.url) as nexus:
        assert nexus.submit("resubmitter", {"tag": tag}).result() == "done"

    assert len(server.runs(tag=tag)) == 5


def test_a_command_with_a_key_and_a_delay_can_be_repeated(server, tag):
    command = ["submit", "silent", "--idempotency-key", tag, "--not-before", "1s"]

    first, again = server.cli(*command), server.cli(*command)

    assert (again.returncode, again.stdout) == (0, first.stdout)


def test_a_maps_key_gives_its_finished_sweep_and_is_refused_for_another_request(server, tag):
    with Client(server.url) as nexus:
        first = nexus.map("square", [{"n": 2}], key=tag)
        assert first.results() == [{"square": 4}]

        assert nexus.map("square", [{"n": 2}], key=tag)[0].id == first[0].id
        with pytest.raises(Refused, match=f"different request, which made sweep {first.id}"):
            nexus.map("square", [{"n": 2}], key=tag, custom_configuration={"container": {"versionTag": "2"}})
