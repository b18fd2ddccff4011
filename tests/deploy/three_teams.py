"""Runs the how-to page about three teams on two clusters, as it is written."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.deploy.image import ROOT
from tests.support.nexus import NEXUS
from tests.support.processes import eventually, free_ports
from tests.support.programs import conda, find_or_install, run

PAGE = (ROOT / "docs/how-to/share-a-fleet.md").read_text(encoding="utf-8")
SESSION = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL)).splitlines()
SHOWN = [line for line in SESSION if not line.startswith("$ ")]


def follow_the_page(east, west, folder):
    """Only the first block, which has the reader's own addresses, is replaced.

    Return what the commands printed, Nexus's URL, and the operator's token.
    """
    (port,) = free_ports(1)
    (public_url,) = {f"http://{cluster.node.expose(port)}" for cluster in (east, west)}
    _, *blocks = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    commands = [line.removeprefix("$ ") for line in SESSION if line.startswith("$ ")]
    script = "\n".join(["exec 2>&1", "set -e", *blocks, "set +e", *commands, "echo $NEXUS_TOKEN"])
    programs = [NEXUS.parent, conda("helm", "kubernetes-helm"), east.environment["PATH"]]
    variables = {
        "registry": "localhost",
        "west_api": f"https://{east.node.expose(west.port)}",
        "public_url": public_url,
        "NEXUS_URL": f"http://127.0.0.1:{port}",
        "KUBECONFIG": ":".join(
            _context(name, cluster, folder) for name, cluster in (("east", east), ("west", west))
        ),
        "PATH": ":".join(map(str, programs)),
        "HOME": str(folder),
    }
    (folder / "charts").symlink_to(ROOT / "charts")
    for cluster in (east, west):
        cluster.node.load_busybox("localhost/busybox:1.37")
    with ThreadPoolExecutor(1) as pool:
        shell = pool.submit(run, "sh", "-c", script, cwd=folder, env=variables)
        find = [
            "get",
            "service/nexus",
            "-n",
            "nexus-system",
            "--ignore-not-found",
            "-o",
            "jsonpath={.spec.clusterIP}",
        ]
        # This stands in for the reader's Ingress.
        address = eventually(lambda: east.kubectl(*find) or (shell.done() and shell.result()), 180)
        east.node.publish(port, f"{address}:8080")
        output = shell.result()
    return output, variables["NEXUS_URL"], output.split()[-1]


def examples_layer(root):
    """The examples, and the programs that they need beside Python and Nexus."""
    shutil.copytree(ROOT / "examples", root / "examples")
    (root / "usr/bin").mkdir(parents=True)
    for name in ("curl", "jq"):
        program = find_or_install(name, name)
        shutil.copy(program, root / "usr/bin")
        for library in map(Path, re.findall(r"=> (/\S+)", run("ldd", program))):
            (root / library.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library.relative_to("/"))
    root.chmod(0o755)
    return root


def _context(name, cluster, folder):
    path = folder / f"{name}.json"
    path.write_text(json.dumps(json.loads(cluster.kubeconfig.read_text())).replace('"test"', f'"{name}"'))
    return str(path)
