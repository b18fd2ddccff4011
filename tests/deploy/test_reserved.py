"""No template can use what a release of the chart keeps for Nexus itself.

Helm installs the chart in clusters without nodes. The server runs outside, with the tokens of its accounts.
"""

import uuid
from contextlib import closing

import pytest

from nexus.admission.capacity import ShardTerms
from nexus.kube.cluster import Cluster
from nexus.runs.records import AttemptId
from nexus.shards.kubernetes.shard import KubernetesShard
from nexus.shards.protocol import JobRefused
from nexus.templates.jobs.render import Access, JobDetails, render_job
from nexus.templates.jobs.reserved import items_named_by, listed_in
from tests.deploy.helm import CHART, helm
from tests.deploy.test_chart import EVERYTHING, SCALED, render, rights_by_account
from tests.rules.templates.test_job import configure
from tests.support.cluster.namespace import Namespace, secret
from tests.support.manifests import IMAGE, template, workgroup
from tests.support.nexus import Server
from tests.support.processes import eventually

pytestmark = pytest.mark.slow

REFUSAL = "it belongs to Nexus itself"
MOUNT = {"name": "a", "mountPath": "/a"}
OF_THE_OPERATOR = EVERYTHING | {
    "database": {"url": "postgresql://db"},
    "redis": {"url": "", "existingSecret": "cache"},
    "objectStore": {"url": "s3://runs", "existingSecret": "bucket"},
    "signingKeys": {"existingSecret": "keys"},
    "shardsSecret": "kubeconfigs",
    "extraEnv": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "variable", "key": "a"}}}],
    "extraVolumes": [
        {"name": "a", "secret": {"secretName": "mounted"}},
        {"name": "b", "projected": {"sources": [{"secret": {"name": "projected"}}]}},
        {"name": "c", "persistentVolumeClaim": {"claimName": "disk"}},
    ],
}


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"persistence": {"existingClaim": "restored"}},
        SCALED,
        OF_THE_OPERATOR,
        {"mode": "shard", "agent": {"enabled": True}},
    ],
)
def test_a_release_lists_all_that_it_creates_or_its_pods_use_but_the_account_without_rights(values):
    manifests = render(values)
    kinds = ("Secret", "ServiceAccount", "PersistentVolumeClaim")
    own = {f"{each['kind']}/{each['metadata']['name']}" for each in manifests if each["kind"] in kinds}
    for each in manifests:
        own |= items_named_by(each) if "template" in each.get("spec", {}) else set()

    listed = set().union(*(listed_in(each) for each in manifests if each["kind"] == "ConfigMap"))

    assert own - listed == {"ServiceAccount/nexus"}
    assert "nexus" not in rights_by_account(manifests) | rights_by_account(manifests, "ClusterRole")


def test_the_account_for_runs_is_in_their_namespace_and_has_no_cloud_identity():
    manifests = render({"runsNamespace": "runs", "serviceAccountAnnotations": {"role": "nexus"}})

    accounts = {
        each["metadata"]["name"]: each["metadata"] for each in manifests if each["kind"] == "ServiceAccount"
    }
    assert (accounts["nexus"]["namespace"], "annotations" in accounts["nexus"]) == ("runs", False)


def install(space, release, **values):
    helm("install", release, CHART, "-n", space.name, "--skip-crds", values=values, cluster=space.cluster)


def using(name, account=None, pool=None, **environment):
    container = IMAGE | ({"serviceAccountName": account} if account else {})
    return template(name, container=container, workgroup=pool, runtimeEnvironment=environment)


def mapping(name, **more):
    return {"mappedEnvironmentVariables": [{"secretRef": {"name": name, **more}}]}


@pytest.fixture
def space(control_plane):
    return Namespace(control_plane, f"reserved-{uuid.uuid4().hex[:8]}")


@pytest.mark.parametrize("syncs", [True, False])
def test_no_run_gets_what_is_ours_on_either_cluster_and_upstreams_account_has_no_rights(
    space, cluster, tmp_path, syncs
):
    home, east = space, Namespace(cluster, space.name)
    common = {"sync": {"enabled": syncs}, "seeNodes": False}
    install(home, "nexus", database={"existingSecret": "database"}, **common)
    install(east, "edge", mode="shard", **common)
    home.apply(secret("database", url="swordfish"), workgroup("home", "standalone"), workgroup("far", "east"))
    by_key = [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "database", "key": "url"}}}]
    refused = [
        using("account", "nexus-server", "home"),
        using("keys", pool="home", secretFileMounts={"nexus-signing-keys": MOUNT}),
        using("kubeconfigs", pool="home", **mapping("nexus-shards", optional=True)),
        using("database", pool="home", environmentVariables=by_key),
        using("values", pool="home", **mapping("sh.helm.release.v1.nexus.v1", optional=True)),
        using("volume", pool="home", storageMounts={"nexus": MOUNT}),
        using("shard-account", "edge-nexus-shard", "far"),
        using("shard-token", pool="far", **mapping("edge-nexus-token")),
        *[using("keys-by-sync", pool="far", **mapping("nexus-signing-keys"))] * syncs,
    ]
    home.apply(*refused, using("upstream-home", "nexus", "home"), using("upstream-far", "nexus", "far"))
    for each, account, path in ((home, "nexus-server", "home"), (east, "edge-nexus-shard", "shards/east")):
        token = each.kubectl("create", "token", account).strip()
        each.cluster.write_kubeconfig(tmp_path / f"{path}.kubeconfig", token=token)
    flags = ["--kubeconfig", tmp_path / "home.kubeconfig", "--shards", tmp_path / "shards", "--standalone"]

    with Server(tmp_path, *flags, "--namespace", home.name, *["--no-sync"] * (not syncs)) as server:
        eventually(lambda: len(server.template_names()) == len(refused) + 2)
        runs = [server.submit(each["metadata"]["name"]) for each in refused]
        for run in map(server.finished, runs):
            assert (run["stage"], REFUSAL in run["error"]["details"]) == ("SCHEDULING_FAILED", True), run
        if syncs:
            home.status("keys-by-sync", Ready="ErrResourceReserved")
        server.submit("upstream-home")
        assert server.finished(server.submit("upstream-far"))["stage"] == "COMPLETED"

    assert east.secret("nexus-signing-keys") is None
    for each in (home, east):
        pods = [
            "get",
            "pods",
            "-l",
            "nexus.runs/run-id",
            "-o",
            "jsonpath={.items[*].spec.serviceAccountName}",
        ]
        assert eventually(lambda each=each, pods=pods: each.kubectl(*pods)) == "nexus"
        rights = each.kubectl("auth", "can-i", "--list", f"--as=system:serviceaccount:{each.name}:nexus")
        assert [kind for kind in ("secrets", "jobs", "pods", "configmaps") if kind in rights] == []


def test_a_shard_that_still_has_our_account_under_upstreams_name_gives_no_pod_its_token(space, tmp_path):
    """So the previous chart left it. Its upgrade is refused until that token is deleted."""
    space.kubectl("create", "serviceaccount", "nexus")
    space.kubectl("create", "rolebinding", "a", "--clusterrole=admin", f"--serviceaccount={space.name}:nexus")
    old_token = secret("nexus-token", "kubernetes.io/service-account-token")
    old_token["metadata"]["annotations"] = {"kubernetes.io/service-account.name": "nexus"}
    space.apply(old_token)
    token = eventually(lambda: space.secret("nexus-token").get("token"))
    cluster = Cluster(space.cluster.write_kubeconfig(tmp_path / "kubeconfig", token=token))

    def job_of(manifest):
        details = JobDetails("us", AttemptId(str(uuid.uuid4()), 1), "east")
        return render_job(configure("a", None, manifest), details, Access("http://a", "http://a"))

    with closing(KubernetesShard(ShardTerms("east", 9), cluster, space.name, "us")) as shard:
        shard.create(job := job_of(using("a", "nexus")), None)
        with pytest.raises(JobRefused, match=REFUSAL):
            shard.create(job_of(using("a", **mapping("nexus-token"))), None)

    pod = space.find(f"job/{job['metadata']['name']}")["spec"]["template"]["spec"]
    assert (pod.get("serviceAccountName"), pod["automountServiceAccountToken"]) == (None, False)
    with pytest.raises(RuntimeError, match="First run: kubectl delete secret"):
        install(space, "nexus", mode="shard")
