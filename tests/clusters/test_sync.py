"""The originals are in a cluster without nodes, which is also the shard `standalone`. `east` has a node."""

import time
import uuid
from contextlib import ExitStack

import pytest

from nexus.sync.rules.digests import OWNER_LABEL
from tests.support.cluster.faults import FaultProxy, Refusal
from tests.support.cluster.namespace import Namespace, config_map, secret
from tests.support.manifests import template, workgroup
from tests.support.nexus import Server
from tests.support.processes import eventually, free_ports

ALIAS = "head-office"
OURS = {OWNER_LABEL: ALIAS}
POOL = workgroup("east-pool", "east")
FORECAST = "nexusalgorithmtemplate/forecast"


def forecast(*secrets, name="forecast", script="echo $PASSWORD", **environment):
    sources = [{"secretRef": {"name": each}} for each in secrets]
    return template(
        name,
        f'({script}) > /tmp/out; wget -qO- --post-file /tmp/out "$NEXUS_RESULT_URL"',
        workgroup="east-pool",
        runtimeEnvironment={"mappedEnvironmentVariables": sources} | environment,
    )


@pytest.fixture
def home(control_plane):
    home = Namespace(control_plane, f"sync-{uuid.uuid4().hex[:8]}")
    home.apply(POOL)
    return home


@pytest.fixture
def east(cluster, home):
    return Namespace(cluster, home.name)


@pytest.fixture
def proxies(home, east, tmp_path):
    with FaultProxy(home.cluster) as before_home, FaultProxy(east.cluster) as before_east:
        before_home.write_kubeconfig(tmp_path / "home.kubeconfig")
        before_east.write_kubeconfig(tmp_path / "shards/east.kubeconfig")
        yield {"home": before_home, "east": before_east}


@pytest.fixture
def start(home, east, proxies, tmp_path):
    def start(*flags):
        (port,) = free_ports(1)
        where = [
            "--kubeconfig",
            tmp_path / "home.kubeconfig",
            "--shards",
            tmp_path / "shards",
            "--standalone",
        ]
        names = ["--namespace", home.name, "--sync-alias", ALIAS]
        public_url = f"http://{east.cluster.node.expose(port)}"
        server = stack.enter_context(
            Server(tmp_path, *where, *names, "--public-url", public_url, *flags, port=port)
        )
        eventually(lambda: server.http.get("/readyz").is_success)
        return server

    with ExitStack() as stack:
        yield start
    log = (tmp_path / "server.log").read_text()
    assert [words for words in ("Traceback", "swordfish", "c3dvcmRmaXNo") if words in log] == []
    assert [call for call in proxies["home"].calls if call.method in ("PUT", "DELETE")] == []


def test_all_that_a_template_names_is_copied_kept_current_and_repaired(start, home, east):
    variables = [
        {"name": "A", "valueFrom": {"secretKeyRef": {"name": "keyed", "key": "a"}}},
        {"name": "B", "valueFrom": {"configMapKeyRef": {"name": "tuning", "key": "b"}}},
        {"name": "C", "valueFrom": {"secretKeyRef": {"name": "nowhere", "key": "c", "optional": True}}},
    ]
    manifest = forecast(
        "warehouse",
        script="echo $PASSWORD $A $B $(cat /tls/tls.key /lists/holidays)",
        environmentVariables=variables,
        secretFileMounts={"certificate": {"name": "tls", "mountPath": "/tls"}},
        configurationFileMounts={"lists": {"name": "lists", "mountPath": "/lists"}},
    )
    certificate = secret("certificate", "kubernetes.io/tls", **{"tls.key": "key\n", "tls.crt": "crt"})
    home.apply(secret("warehouse", PASSWORD="swordfish"), secret("keyed", a="1"), secret("unnamed", a="1"))
    home.apply(config_map("tuning", b="2"), config_map("lists", holidays="easter"), certificate, manifest)
    server = start()

    assert server.result(server.submit("forecast")) == b"swordfish 1 2 key easter\n"
    status = home.status("forecast", Ready="AlgorithmReady", Synced="Synced")
    assert status["Ready"]["message"] == 'Algorithm "forecast" ready'
    assert (status["syncedToClusters"], status["syncedSecrets"], status["syncedConfigurations"]) == (
        ["east"],
        ["certificate", "keyed", "warehouse"],
        ["lists", "tuning"],
    )
    home.status("east-pool", "nexusalgorithmworkgroup", Ready="AlgorithmReady", Synced="Synced")
    assert (east.find("secret/certificate")["type"], east.secret("unnamed")) == ("kubernetes.io/tls", None)
    assert home.kubectl("get", FORECAST).split()[7:12] == ["forecast", "True", "True", "busybox", "local"]

    home.apply(secret("warehouse", PASSWORD="rotated"))
    east.kubectl(
        "patch", "secret/keyed", "-p", '{"stringData": {"a": "drifted", "b": "x"}, "immutable": true}'
    )
    east.kubectl("delete", "configmap/lists")
    east.kubectl("patch", FORECAST, "--type=merge", "-p", '{"spec": {"command": "drifted"}}')
    eventually(
        lambda: (east.secret("warehouse"), east.secret("keyed")) == ({"PASSWORD": "rotated"}, {"a": "1"})
    )
    eventually(lambda: east.find("configmap/lists") and east.find(FORECAST)["spec"] == manifest["spec"])

    home.kubectl("delete", FORECAST)
    eventually(lambda: not east.kubectl("get", "secrets,nexusalgorithmtemplates", "-o", "name"))
    assert len(home.kubectl("get", "secrets", "-o", "name").split()) == 4


def test_a_strangers_object_is_left_alone_and_the_run_waits_until_it_is_handed_over(start, home, east):
    home.apply(
        secret("warehouse", PASSWORD="swordfish"), forecast("warehouse"), forecast("theirs", name="local")
    )
    home.apply(secret("restored", labels=OURS, a="1"))  # An original that looks like a copy.
    east.apply(secret("warehouse", PASSWORD="theirs"), secret("theirs", PASSWORD="own"))
    east.apply(secret("another", labels={OWNER_LABEL: "another-installation"}))
    server = start("--start-grace-seconds", 0)

    waiting = server.submit("forecast")
    run = server.reason_mentions(waiting, "shard east lacks Secret warehouse (the shard has a different one")
    status = home.status("forecast", Ready="ErrResourceExists", Synced="ErrResourceExists")

    assert server.result(server.submit("local")) == b"own\n"
    assert (run["stage"], status["syncedToClusters"], status["syncedSecrets"]) == (
        "BUFFERED",
        [],
        [],
    )
    assert "ErrResourceExists" in home.kubectl("get", "events")
    assert east.secret("warehouse") == {"PASSWORD": "theirs"}
    east.kubectl("label", "secret/warehouse", f"{OWNER_LABEL}={ALIAS}")
    assert server.result(waiting) == b"swordfish\n"
    assert all((east.find("secret/another"), home.find("secret/restored")))


def test_a_run_waits_for_its_secret_which_stays_for_as_long_as_the_run_needs_it(start, home, east):
    home.apply(forecast("late"))
    server = start()
    run_id = server.submit("forecast")
    server.reason_mentions(run_id, 'secret "late" not found there, nor beside the templates')
    home.status("forecast", Ready="ErrResourceMissing")
    assert east.kubectl("get", "jobs", "-o", "name") == ""

    home.apply(forecast())  # The run's own configuration is frozen.
    home.apply(secret("late", PASSWORD="swordfish"))

    assert server.result(run_id) == b"swordfish\n"
    eventually(lambda: east.secret("late") is None)


def test_a_dead_shard_blocks_no_other_and_a_failing_one_is_tried_again(start, home, east, proxies, tmp_path):
    east.cluster.write_kubeconfig(tmp_path / "shards/dead.kubeconfig", port=free_ports(1)[0])
    home.apply(secret("warehouse", PASSWORD="swordfish"), forecast("warehouse"))
    home.apply(workgroup("east-pool", clusters=["dead", "east"]))
    refusal = Refusal(403, "a policy forbids it")
    proxies["east"].fault = lambda call: refusal if call.method == "POST" and "secrets" in call.path else None
    server = start()

    run_id = server.submit("forecast")
    server.reason_mentions(run_id, "lacks Secret warehouse (a policy forbids it)")
    home.status("forecast", Ready="ErrResourceSyncError")
    proxies["east"].fault = lambda call: None

    assert server.result(run_id) == b"swordfish\n"
    status = home.status("forecast", Ready="AlgorithmReady", Synced="ShardUnreachable")
    assert (status["syncedToClusters"], "Shard dead" in status["Synced"]["message"]) == (
        ["east"],
        True,
    )


def test_while_the_originals_cannot_be_read_copies_stay_and_runs_start(start, home, east, proxies):
    home.apply(secret("warehouse", PASSWORD="swordfish"), forecast("warehouse"))
    server = start()
    home.status("forecast", Synced="Synced")
    server.stop()

    proxies["home"].fault = lambda call: Refusal(403, "no") if "/secrets" in call.path else None
    server.start()

    assert server.result(server.submit("forecast")) == b"swordfish\n"
    home.status("forecast", Ready="AlgorithmReady", Synced="ErrResourceSyncError")

    proxies["home"].fault = lambda call: None
    home.kubectl("delete", "secret/warehouse")
    eventually(lambda: east.secret("warehouse") is None)
    home.status("forecast", Ready="ErrResourceMissing")


def test_status_names_what_makes_a_template_unusable_and_all_comes_to_rest(start, home, proxies):
    greedy = template("greedy", computeResources={"limits": {"cpu": "1"}, "requests": {"cpu": "2"}})
    home.apply(
        greedy, template("lost", workgroup="none"), template("far", workgroup="far"), workgroup("far", "mars")
    )
    start()

    assert "above the limit" in home.status("greedy", Ready="Invalid", Synced="Synced")["Ready"]["message"]
    assert "'none'" in home.status("lost", Ready="Invalid", Synced="Synced")["Ready"]["message"]
    assert "no shard mars" in home.status("far", Ready="NoShard", Synced="Synced")["Ready"]["message"]
    for pool in ("far", "east-pool"):
        home.status(pool, "nexusalgorithmworkgroup", Synced="Synced")
    time.sleep(1)
    quiet_since = time.monotonic()
    time.sleep(5)
    calls = [call for proxy in proxies.values() for call in proxy.calls]
    # A shard reads the namespace kube-system now and then, to be sure that its cluster is the same.
    routine = ("watch=true", "/namespaces/kube-system")
    assert [
        call for call in calls if call.at > quiet_since and not any(each in call.path for each in routine)
    ] == []


def test_upstreams_copies_are_taken_over_and_outlive_the_templates_that_owned_them(start, home, east):
    labelled = forecast("warehouse", name="retired")
    labelled["metadata"]["labels"] = OURS
    east.apply(labelled)
    retired = east.find("nexusalgorithmtemplate/retired")
    owner = {field: retired[field] for field in ("apiVersion", "kind")}
    owner |= {field: retired["metadata"][field] for field in ("name", "uid")}
    copy = secret("warehouse", labels=OURS, PASSWORD="swordfish")
    copy["metadata"]["ownerReferences"] = [owner]
    east.apply(copy)
    uid = east.find("secret/warehouse")["metadata"]["uid"]
    home.apply(secret("warehouse", PASSWORD="swordfish"), forecast("warehouse"))

    start()

    home.status("forecast", Synced="Synced")
    eventually(lambda: not east.find("nexusalgorithmtemplate/retired"))
    metadata = east.find("secret/warehouse")["metadata"]
    assert (metadata["uid"], metadata.get("ownerReferences")) == (uid, None)


def test_an_outage_of_the_originals_releases_no_run_onto_a_strangers_secret(start, home, east, proxies):
    home.apply(secret("warehouse", PASSWORD="swordfish"), forecast("warehouse"))
    east.apply(secret("warehouse", PASSWORD="theirs"))
    server = start()
    run_id = server.submit("forecast")
    server.reason_mentions(run_id, "the shard has a different one")
    server.stop()

    proxies["home"].fault = lambda call: Refusal(403, "no") if "/secrets" in call.path else None
    server.start()

    assert server.reason_mentions(run_id, "the original cannot be read")["stage"] == "BUFFERED"


def test_a_copy_that_cannot_be_replaced_is_not_said_to_be_on_its_way(start, home, east):
    stuck = secret("warehouse", labels=OURS, PASSWORD="old") | {"immutable": True}
    stuck["metadata"]["finalizers"] = ["example.test/hold"]
    east.apply(stuck)
    home.apply(secret("warehouse", PASSWORD="swordfish"), forecast("warehouse"))
    server = start()

    run_id = server.submit("forecast")
    server.reason_mentions(run_id, "object is being deleted")
    east.kubectl("patch", "secret/warehouse", "--type=merge", "-p", '{"metadata": {"finalizers": null}}')

    assert server.result(run_id) == b"swordfish\n"


def test_copies_go_only_where_their_template_may_run_and_no_override_draws_a_secret(start, home, east):
    tuned = {"mappedEnvironmentVariables": [{"configMapRef": {"name": "tuning"}}]}
    private = forecast("payroll", name="private")
    harmless = forecast(name="harmless", script="echo $RATE", **tuned)
    for each in (private, harmless):
        each["spec"]["workgroupRef"] = {"name": "home-pool"}
    home.apply(secret("payroll", PASSWORD="swordfish"), config_map("tuning", RATE="3"))
    home.apply(workgroup("home-pool", "standalone"), workgroup("also-home", "standalone"), private, harmless)
    east.apply(secret("payroll", labels=OURS, PASSWORD="swordfish"))  # As an earlier release left it.
    server = start()
    assert home.status("private", Synced="Synced")["syncedToClusters"] == ["standalone"]

    def submit(algorithm, pool):
        body = {"algorithmParameters": {}, "customConfiguration": {"workgroupRef": {"name": pool}}}
        return server.http.post(f"/algorithm/v1/run/{algorithm}", json=body)

    refusal = submit("private", "east-pool")
    assert (refusal.status_code, "does not include shard east" in refusal.text) == (400, True)
    assert submit("private", "also-home").status_code == 202
    assert server.result(submit("harmless", "east-pool").json()["requestId"]) == b"3\n"
    assert east.kubectl("get", "secrets,nexusalgorithmtemplates", "-o", "name") == ""

    home.apply(workgroup("home-pool", "east"))
    eventually(lambda: east.secret("payroll"))
    home.apply(workgroup("home-pool", "standalone"))
    eventually(lambda: not east.secret("payroll"))


def test_removing_a_shard_takes_back_our_copies_and_nothing_else(start, home, east, tmp_path):
    """The shard `twin` is the same cluster under another name, so it shares the copies."""
    east.cluster.write_kubeconfig(tmp_path / "shards/twin.kubeconfig")
    home.apply(secret("warehouse", PASSWORD="swordfish"), forecast("warehouse", script="sleep 600"))
    east.apply(secret("theirs", a="1"))
    server = start()
    run_id = server.started(server.submit("forecast"))["id"]
    copy = east.find("secret/warehouse")["metadata"]["uid"]

    refusal = server.cli("shards", "remove", "east")
    assert (refusal.returncode, "still has runs (1)" in refusal.stderr) == (2, True)
    assert server.cli("shards", "remove", "twin").returncode == 0
    assert east.find("secret/warehouse")["metadata"]["uid"] == copy
    server.cancel(run_id)
    assert "is removed" in server.cli("shards", "remove", "east").stdout

    kinds = "secrets,nexusalgorithmtemplates,nexusalgorithmworkgroups"
    assert east.kubectl("get", kinds, "-o", "name").split() == ["secret/theirs"]
    server.reason_mentions(server.submit("forecast"), "shard east has been removed")
    assert (server.shards()["east"]["state"], east.secret("warehouse")) == ("removed", None)
    server.cli("uncordon", "east")
    eventually(lambda: east.secret("warehouse"))
