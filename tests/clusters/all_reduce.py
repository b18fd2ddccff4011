"""Runs the PyTorch example across pods on a real node. Its image is too large for `make test`."""

import json
import shutil
import tempfile
from pathlib import Path

import yaml

from tests.support.cluster.control_plane import kubernetes
from tests.support.cluster.python_image import add_c_library
from tests.support.nexus import Server
from tests.support.processes import free_ports
from tests.support.programs import cached, install_conda

PACKAGES = "python=3.11", "pytorch-cpu", "nomkl"


def install(root):
    (prefix := root / "usr/local").mkdir(parents=True)
    install_conda(prefix, *PACKAGES)
    add_c_library(root)


def main():
    with tempfile.TemporaryDirectory() as scratch, kubernetes(with_node=True) as cluster:
        folder, (port,) = Path(scratch), free_ports(1)
        templates = shutil.copytree(Path(__file__).parents[2] / "examples/gang", folder / "templates")
        image = yaml.safe_load((templates / "all-reduce.yaml").read_text())["spec"]["container"]
        layer = cached("pytorch-image", repr(PACKAGES), install)
        cluster.node.load_image("{registry}/{image}:{versionTag}".format(**image), [layer])
        cluster.node.start_dns()
        cluster.write_kubeconfig(folder / "shards/node.kubeconfig")
        flags = "--templates", templates, "--shards", folder / "shards"
        with Server(
            folder, *flags, "--public-url", f"http://{cluster.node.expose(port)}", port=port
        ) as server:
            run_id = server.submit("all-reduce")
            server.finished(run_id)
            print(server.cli("get", run_id).stdout, server.cli("logs", "--follow", run_id).stdout)
            assert json.loads(server.result(run_id)) == {"sum": 6}


if __name__ == "__main__":
    main()
