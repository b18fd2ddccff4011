from nexus.runs.stages import Propagation
from nexus.shards.kubernetes.pods import JOB_UID_LABEL
from tests.shards.conftest import watched_cluster
from tests.support.processes import eventually


def test_a_pod_that_is_created_after_its_job_was_removed_is_killed(control_plane, tmp_path):
    with watched_cluster(control_plane, tmp_path) as watched:
        attempt, job = watched.job("sleep 600")
        uid = watched.shard.create(job, None)
        eventually(lambda: control_plane.pods(attempt.run_id))
        watched.until(attempt, lambda job: job.uid == uid)
        eventually(lambda: watched.shard.remove(attempt.job_name, uid, Propagation.BACKGROUND))
        watched.until(attempt, lambda job: job.gone)

        # It has no owner, so the garbage collector cannot be what removes it.
        pod = job["spec"]["template"]
        labels = pod["metadata"]["labels"] | {JOB_UID_LABEL: uid}
        metadata = {"name": f"{attempt.job_name}-late", "labels": labels}
        control_plane.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]})

        eventually(lambda: not control_plane.pods(attempt.run_id))
