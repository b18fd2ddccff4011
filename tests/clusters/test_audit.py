import json
import shutil
import signal

from tests.support.nexus import nexus
from tests.support.processes import eventually, free_ports

COMPONENT = "science.sneaksanddata.com/nexus-component=algorithm-run"


def audit(server, *flags):
    return nexus("audit", "--data", server.data, "--shards", server.folder / "shards", *flags)


def findings(server):
    return {found["job"]: found["kind"] for found in json.loads(audit(server, "--json").stdout)["found"]}


def job_names(cluster):
    return {job["metadata"]["name"] for job in cluster.jobs()}


def recreate(cluster, job):
    metadata = {"name": job["metadata"]["name"], "labels": job["metadata"]["labels"]}
    spec = {"template": {"spec": job["spec"]["template"]["spec"]}}
    cluster.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})


def test_the_supervisor_mends_what_is_ours_and_only_delete_removes_the_rest(
    start_west, control_plane, tmp_path
):
    server = start_west()
    healthy, bereft, cancelled = ids = [server.submit("mark") for _ in range(3)]
    eventually(lambda: len(server.runs(stage="RUNNING")) == len(ids))
    (resurrected,) = control_plane.jobs(cancelled)
    server.cancel(cancelled)
    eventually(lambda: server.shards()["west"]["running"] == 0)
    clean = audit(server)
    assert (clean.returncode, clean.stdout) == (0, "The database agrees with west.\n")

    server.stop()
    shutil.copytree(server.data, tmp_path / "backup")
    server.start()
    forgotten = server.submit("mark")
    server.reason_mentions(forgotten, "Unschedulable")
    server.stop(signal.SIGKILL)
    shutil.rmtree(server.data)
    shutil.move(tmp_path / "backup", server.data)
    control_plane.kubectl("delete", "job", bereft)
    recreate(control_plane, resurrected)
    for name, labels in {
        "upstream": [COMPONENT],
        "other": [COMPONENT, "nexus.runs/installation=x"],
        "cron": ["a=b"],
    }.items():
        control_plane.kubectl("create", "job", name, "--image=none")
        control_plane.kubectl("label", "job", name, *labels)

    unknown = dict.fromkeys([forgotten, "upstream", "other"], "unknown-job")
    assert findings(server) == unknown | {bereft: "run-without-job", cancelled: "leftover-job"}
    server.start()
    assert server.finished(bereft)["error"]["kind"] == "job-deleted"
    eventually(lambda: job_names(control_plane) == {healthy, "cron", *unknown})
    told = audit(server)
    assert told.returncode == 1
    assert all(words in told.stdout for words in ("upstream Nexus", "another installation", "restored"))

    assert audit(server, "--delete").returncode == 0
    assert (job_names(control_plane), findings(server)) == ({healthy, "cron"}, {})
    eventually(lambda: len(control_plane.pods()) == 2)


def test_an_audit_that_cannot_see_everything_says_so(start_west, control_plane, tmp_path):
    control_plane.write_kubeconfig(tmp_path / "shards/dead.kubeconfig", port=free_ports(1)[0])
    server = start_west()

    partial = audit(server)
    mistaken = nexus("audit", "--delete", "--data", tmp_path / "typo", "--shards", tmp_path / "shards")

    assert (partial.returncode, "Shard dead could not be audited" in partial.stderr) == (2, True)
    assert (mistaken.returncode, "There is no database" in mistaken.stderr) == (2, True)


def test_a_live_job_that_is_seen_through_a_second_kubeconfig_is_spared(start_west, control_plane, tmp_path):
    server = start_west()
    server.reason_mentions(run_id := server.submit("mark"), "Unschedulable")
    control_plane.write_kubeconfig(tmp_path / "shards/alias.kubeconfig")

    assert (audit(server, "--delete").returncode, job_names(control_plane)) == (0, {run_id})
