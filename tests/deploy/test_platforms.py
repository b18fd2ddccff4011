"""The chart under Argo CD, in a mesh, with a cloud identity, and with either version of IP."""

import base64
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import yaml

from nexus.kube.cluster import Cluster, ClusterError
from nexus.kube.key_secret import shared_keys
from nexus.server.assembly import listen
from tests.deploy.helm import CHART, helm
from tests.deploy.test_chart import SCALED, render
from tests.support.cluster.namespace import Namespace

pytestmark = pytest.mark.slow


def test_every_rendering_without_a_cluster_is_the_same():
    assert render(SCALED) == render(SCALED)


def test_pods_agree_on_one_signing_key_which_outlasts_an_upgrade_and_a_rollback(control_plane, tmp_path):
    space = Namespace(control_plane, "keys")
    values = {"seeNodes": False, "persistence": {"existingClaim": "none"}}
    release = "nexus", CHART, "--namespace", space.name
    helm("install", *release, "--skip-crds", values=values, cluster=control_plane)
    token = space.kubectl("create", "token", "nexus-server").strip()

    with closing(Cluster(control_plane.write_kubeconfig(tmp_path / "config", token=token))) as cluster:

        def keys(_=None):
            return shared_keys(cluster, space.name, "nexus-signing-keys")

        with ThreadPoolExecutor(4) as pods:
            (key,) = set(pods.map(keys, range(4)))
        helm("upgrade", *release, values=values, cluster=control_plane)
        helm("rollback", "nexus", "1", "--namespace", space.name, cluster=control_plane)

        assert (len(key), keys()) == (64, key)
        with pytest.raises(ClusterError, match="cannot patch"):
            cluster.call("PATCH", "/api/v1/namespaces/keys/secrets/another", body={})

    # A key that an earlier chart wrote has no annotation, and has to stay in what Helm applies.
    space.kubectl("annotate", "secret/nexus-signing-keys", "nexus.runs/generated-")
    planned = helm("upgrade", *release, "--dry-run=server", values=values, cluster=control_plane)
    assert base64.b64encode(key).decode() in planned
    helm("uninstall", "nexus", "--namespace", space.name, cluster=control_plane)


def test_the_migration_has_the_identity_and_the_annotations_of_the_other_pods():
    identity, label = {"eks.amazonaws.com/role-arn": "role"}, {"azure.workload.identity/use": "true"}
    given = {"serviceAccountAnnotations": identity, "podLabels": label, "podAnnotations": {"mesh": "on"}}

    made = {(each["kind"], each["metadata"]["name"]): each for each in render(SCALED | given)}

    pod = made["Job", "nexus-migrate"]["spec"]["template"]
    account = made["ServiceAccount", pod["spec"]["serviceAccountName"]]["metadata"]["annotations"]
    assert account.items() >= (identity | {"helm.sh/hook": "pre-install,pre-upgrade"}).items()
    assert pod["metadata"]["annotations"].items() >= {
        ("mesh", "on"),
        ("sidecar.istio.io/nativeSidecar", "true"),
    }
    for each in (pod, made["Deployment", "nexus"]["spec"]["template"]):
        assert each["metadata"]["labels"].items() >= label.items()
    assert "ServiceAccount/nexus-migrate" in made["ConfigMap", "nexus-reserved"]["data"]["objects"]


@pytest.mark.parametrize("has_ipv6", [socket.has_dualstack_ipv6(), False])
def test_the_charts_host_takes_each_version_of_ip_that_there_is(monkeypatch, has_ipv6):
    (files,) = [each["data"] for each in render() if "nexus.yaml" in each.get("data", {})]
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)

    with listen(yaml.safe_load(files["nexus.yaml"])["host"], 0, "--port") as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()
        assert listener.getsockname()[0] == ("::" if has_ipv6 else "0.0.0.0")
