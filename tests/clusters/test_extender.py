"""A real kube-scheduler that asks `nexus placement serve`."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import yaml

from tests.extender.stock import serving
from tests.support.cluster.stand_in import stand_in_node
from tests.support.processes import eventually

FAVOURITE = {"name": "tests.plugins.samples:Favourite", "args": {"label": "liked"}}
PAGE = Path(__file__).parents[2] / "docs/how-to/serve-placement.md"


def test_it_binds_where_a_python_plugin_prefers_and_sees_how_full_nodes_are(control_plane, tmp_path):
    cluster = control_plane

    def bound(name, **spec):
        container = {
            "name": "a",
            "image": "a",
            "command": ["sleep", "600"],
            "resources": {"requests": {"cpu": "1"}},
        }
        pod = {"containers": [container], "schedulerName": "nexus", "restartPolicy": "Never"} | spec
        cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod})
        return eventually(
            lambda: json.loads(cluster.get(f"/api/v1/namespaces/nexus/pods/{name}"))["spec"].get("nodeName")
        )

    with ExitStack() as stack:
        stack.callback(cluster.delete_all_jobs)
        large, liked, banned, busy = (
            stack.enter_context(stand_in_node(cluster, tmp_path, {"cpu": cpus}))
            for cpus in ("64", "4", "4", "8")
        )
        eventually(lambda: "not-ready" not in cluster.get("/api/v1/nodes"))
        cluster.kubectl("label", "nodes", liked, banned, "liked=")
        cluster.kubectl("label", "nodes", banned, "banned=")
        flags = "--extender-url", "127.0.0.1:0", "--kubeconfig", cluster.kubeconfig
        ports, log = stack.enter_context(
            serving(tmp_path, {"filters": [FAVOURITE], "scorers": [FAVOURITE]}, *flags)
        )
        documented = re.findall(
            r"```yaml\n(.*?KubeSchedulerConfiguration.*?)```", PAGE.read_text(), re.DOTALL
        )[0]
        configuration = yaml.safe_load(documented.rpartition("```yaml")[2].replace("8888", ports["extender"]))
        stack.enter_context(cluster.second_scheduler("nexus", configuration))
        eventually(lambda: "nodes_listed" in log.read_text())

        assert bound("unadvised", schedulerName="default-scheduler") == large
        assert [bound(f"advised-{number}") for number in range(2)] == [liked] * 2

        for number in range(5):
            bound(f"load-{number}", nodeName=busy)
        (tmp_path / "config.yml").write_text("scorers: [{name: MostAllocated, args: {resources: {cpu: 1}}}]")
        eventually(lambda: "placement_loaded" in log.read_text())
        cluster.kubectl("cordon", liked)
        assert bound("packed") == busy
