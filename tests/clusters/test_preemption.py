"""Preemption and gangs on a real node."""

from datetime import datetime, timedelta

from tests.clusters.test_explaining import eastern
from tests.support.manifests import STOPS_WHEN_ASKED, asking
from tests.support.processes import eventually

PATIENT = """if [ $NEXUS_ATTEMPT = 2 ]; then
  wget -qO /tmp/saved "$NEXUS_CHECKPOINT_URL" && exec wget -qO- --post-file /tmp/saved "$NEXUS_RESULT_URL"
fi
save() { sleep 2; wget -qO- --post-data 42 "$NEXUS_CHECKPOINT_URL"; exit 0; }
trap save TERM; echo ready; sleep 600 & wait"""
# Each member serves its rank, and adds up those of all. In the first attempt, rank 1 then fails.
MEMBER = """mkdir /tmp/www; echo $RANK > /tmp/www/rank; httpd -p $MASTER_PORT -h /tmp/www; sum=0
for peer in $(echo $NEXUS_PEERS | tr , ' '); do
  until rank=$(wget -qO- http://$peer:$MASTER_PORT/rank 2>/dev/null); do sleep 0.3; done
  sum=$((sum + rank))
done
echo "attempt $NEXUS_ATTEMPT has $sum"; touch /tmp/www/done
for peer in $(echo $NEXUS_PEERS | tr , ' '); do
  until wget -qO- http://$peer:$MASTER_PORT/done 2>&1 | grep -q 404; [ $? = 1 ]; do sleep 0.3; done
done
give_up() { wget -qO- --post-data partial "$NEXUS_RESULT_URL"; exit 0; }
if [ $NEXUS_ATTEMPT = 1 ]; then [ $RANK = 1 ] && sleep 2 && exit 7; trap give_up TERM; sleep 600 & wait; fi
wget -qO- --post-data "$RANK $sum" "$NEXUS_RESULT_URL\""""


def most_of_the_node(cluster):
    cpus = int(cluster.kubectl("get", "node", "node", "-o", "jsonpath={.status.allocatable.cpu}"))
    return asking(cpus * 0.6, "32Mi")


def test_a_victim_keeps_its_room_until_its_pod_is_gone_and_then_resumes_from_its_checkpoint(
    start_fleet, cluster
):
    large = most_of_the_node(cluster)
    cluster.apply(
        eastern("patient", PATIENT, computeResources=large, dispatch={"preemptible": True}),
        eastern("urgent", computeResources=large),
    )
    server = start_fleet()
    victim = server.submit("patient")
    eventually(lambda: "ready" in server.logs(victim), 60)
    behind = server.submit("urgent")

    urgent = server.submit("urgent", priority=5)

    server.reason_mentions(victim, f"preempted for run {urgent}")
    assert f"It preempted run {victim}" in server.cli("why", urgent).stdout
    assert server.result(victim) == b"42"
    runs = [server.finished(each) for each in (urgent, victim, behind)]
    assert [run["stage"] for run in runs] == ["COMPLETED"] * 3
    times = [each["launchedAt"] for run in runs for each in run["attempts"][-1:]]
    assert times == sorted(times)
    asked_at = next(each["at"] for each in runs[1]["history"] if "is being stopped" in each["message"])
    assert datetime.fromisoformat(times[0]) - datetime.fromisoformat(asked_at) > timedelta(seconds=2)


def test_members_reach_each_other_by_name_and_all_start_again_when_one_fails(start_fleet, cluster):
    cluster.node.start_dns()
    large = most_of_the_node(cluster)
    cluster.apply(
        eastern("sum", MEMBER, retries=1, dispatch={"replicas": 3}),
        eastern("too-large", computeResources=large, dispatch={"replicas": 2}),
    )
    server = start_fleet()

    gang, too_large = server.submit("sum"), server.submit("too-large")

    assert server.result(gang) == b"0 3"
    assert any("rank 1 exited with code 7" in line for line in server.messages(gang))
    lines = {f"[rank {rank}] attempt {attempt} has 3" for rank in range(3) for attempt in (1, 2)}
    eventually(lambda: lines <= set(server.logs(gang).splitlines()))
    server.reason_mentions(too_large, "has room for 1 of its 2 members")
    assert cluster.jobs(too_large) == []


def test_a_gang_that_cannot_start_whole_gives_its_room_back_and_an_evicted_one_spends_no_retry(
    start_fleet, cluster
):
    """Placement does not see pod affinity, so it sends a gang of which the node takes only one member."""
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"apart": "yes"}}}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    pod = {"metadata": {"labels": {"apart": "yes"}}, "spec": {"affinity": affinity}}
    polite = "[ $NEXUS_ATTEMPT = 1 ] || exit 0; trap 'exit 0' TERM; sleep 600 & wait"
    cluster.apply(
        eastern("apart", STOPS_WHEN_ASKED, dispatch={"replicas": 2, "podTemplate": pod}),
        eastern("polite", polite, retries=0, dispatch={"replicas": 2}),
    )
    server = start_fleet("--move-after-seconds", 5)

    apart = server.submit("apart")
    eventually(lambda: any("members were not all running" in line for line in server.messages(apart)), 60)
    eventually(lambda: not cluster.kubectl("get", "pods", "-o", "name", "-l", f"job-name={apart}"))
    assert not server.get(apart)["finished"]
    server.cancel(apart)

    server.started(evicted := server.submit("polite"))
    cluster.evict(cluster.pods(evicted)[-1]["metadata"]["name"])
    run = server.finished(evicted)
    assert (run["stage"], run["attempt"]) == ("COMPLETED", 2)
