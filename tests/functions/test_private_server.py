import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil

from nexus.client import Client, Env
from nexus.client.private import PrivateServer
from tests.functions.conftest import HERE, stop_private_server, work
from tests.support.nexus import clean_environment
from tests.support.nexus import nexus as command
from tests.support.processes import eventually


def address_in(project):
    return json.loads((project / ".nexus/private/address.json").read_text())


def has_ended(process_id):
    return not psutil.pid_exists(process_id) or psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE


def test_it_is_private_and_shared_and_keeps_its_results_through_a_crash(project, monkeypatch):
    monkeypatch.setenv("NEXUS_DATABASE_URL", "postgresql://127.0.0.1:1/elsewhere")
    (project / "model.py").write_text("def double(n):\n    return 2 * n\n")
    with Client.local(project) as nexus:
        sweep = nexus.map(work.numbered, [{"n": 5}], env=HERE)
        (file,), first = sweep.results(), address_in(project)
        assert command("run", "model.py:double", "-p", "n=4", "--wait", cwd=project).stdout == "8"
        listed = command("list", cwd=project).stdout
        assert (listed.count("COMPLETED"), listed.count("python (model:double)")) == (2, 1)
        assert address_in(project) == first

        os.kill(first["process"], signal.SIGKILL)
        assert nexus.submit(lambda: 3, env=Env(code=None)).result() == 3

    assert httpx2.get(f"{address_in(project)['url']}/api/v1/runs", trust_env=False).status_code == 401
    assert stat.S_IMODE((project / ".nexus/private").stat().st_mode) == 0o700
    second = address_in(project)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    with Client.local(project) as nexus:
        assert nexus.sweep(sweep.id).results()[0].read_bytes() == file.read_bytes() == b"5"
        assert nexus.submit(lambda: os.environ["OMP_NUM_THREADS"], env=Env(code=None)).result() == "7"
    assert has_ended(second["process"])


def test_it_finishes_its_runs_and_then_exits_with_its_runners(project, tmp_path):
    Client.local(project).close()
    PrivateServer(project).stop()
    settings = json.dumps(address_in(project)).encode()
    impatient = "from nexus.server import private; private.LINGER_SECONDS = 2; private.main()"
    with (tmp_path / "log").open("w") as log:
        options = {"cwd": project / ".nexus/private", "env": clean_environment(), "stdout": subprocess.PIPE}
        subprocess.run([sys.executable, "-c", impatient], input=settings, stderr=log, **options)
    with Client.local(project) as nexus:
        run_id, server = nexus.submit(work.use, {"seconds": 3}, env=HERE).id, address_in(project)["process"]

    eventually(lambda: has_ended(server))

    assert all(
        json.loads(each.read_text())["ended"] for each in project.glob(".nexus/*/local/jobs/*/status.json")
    )
    assert "Stage      COMPLETED" in command("get", run_id, cwd=project).stdout


def test_it_exits_when_its_folder_is_deleted(project):
    Client.local(project).close()
    server = address_in(project)["process"]

    shutil.rmtree(project / ".nexus")

    eventually(lambda: has_ended(server))


def test_a_backup_has_the_files_the_checkpoint_and_the_code(project):
    with Client.local(project) as nexus:
        made, failed = (
            nexus.submit(work.numbered, {"n": 9}, env=HERE),
            nexus.submit(work.resume, {"fail_at": 3}, env=HERE),
        )
        made.wait(), failed.wait()
    data = ["--data", project / ".nexus/private"]
    assert command("backup", project / "saved", *data).returncode == 0
    stop_private_server(project)
    shutil.rmtree(project / ".nexus")

    assert command("restore", project / "saved", *data).returncode == 0

    with Client.local(project) as nexus:
        assert nexus.run(made.id).result().read_bytes() == b"9"
        assert nexus.run(failed.id).retry().result() == 3


def test_python_and_python3_of_one_environment_share_a_server(project, monkeypatch):
    addresses = []
    for name in ("python", "python3"):
        monkeypatch.setattr(sys, "executable", str(Path(sys.executable).with_name(name)))
        server = PrivateServer(project)
        server.connect(to_run_code=True)
        server.close()
        addresses.append((project / ".nexus/private/address.json").read_text())

    assert addresses[0] == addresses[1]
