"""`nexus agent`."""

import re
import warnings
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from nexus.templates.documents import fault_of, load
from nexus.templates.fields import faults_of, refusal

commands = typer.Typer(callback=lambda: None)


@commands.command()
def agent(
    node: Annotated[str, typer.Option(help="The name of the node that this runs on.")],
    cgroup_root: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="Where the node's /sys/fs/cgroup is mounted.")
    ],
    kubelet_url: Annotated[
        str, typer.Option(help="The kubelet's address for /configz, such as https://10.0.0.5:10250.")
    ],
    kubelet_root: Annotated[
        Path, typer.Option(help="The kubelet's folder, which has the file cpu_manager_state.")
    ] = Path("/var/lib/kubelet"),
    verify_kubelet: Annotated[
        bool, typer.Option(help="Require that the cluster's CA has signed the kubelet's certificate.")
    ] = True,
    cpu_folder: Annotated[Path, typer.Option(help="The folder in which the kernel lists the CPUs.")] = Path(
        "/sys/devices/system/cpu"
    ),
    mid: Annotated[
        str,
        typer.Option(metavar="YAML", help="Settings of the Mid tier, such as '{midUnallocatedPercent: 50}'."),
    ] = "{}",
    limit_mid_pods: Annotated[
        bool, typer.Option("--limit-mid-pods", help="Set the cgroup limits of Nexus's own Mid pods.")
    ] = False,
    kubeconfig: Annotated[
        Path | None, typer.Option(help="The cluster's kubeconfig. Default: the pod's own credentials.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address for --metrics-port.")] = "127.0.0.1",
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /metrics on this port.")
    ] = None,
    log_format: Annotated[
        Literal["text", "json"], typer.Option(help="How the log is written: text or json.")
    ] = "text",
) -> None:
    """On a node without Koordinator: report its pinned CPUs, and offer what its pods leave unused."""
    from urllib3.exceptions import InsecureRequestWarning

    from nexus.agent.mid import MidSettings
    from nexus.agent.run import Options, run_agent
    from nexus.kube.cluster import Kubelet
    from nexus.logs import configure_logging

    try:
        settings = MidSettings.model_validate(load(mid))
    except ValidationError as error:
        raise refusal("--mid", faults_of(error, "")) from None
    except Exception as error:
        raise refusal("--mid", [fault_of(error)]) from None
    # The chart gives an IPv6 address without brackets.
    if bare := re.fullmatch(r"https://([0-9a-f:]*:[0-9a-f]*):(\d+)", kubelet_url):
        kubelet_url = f"https://[{bare[1]}]:{bare[2]}"
    if not kubelet_url.startswith("https://"):
        raise refusal("--kubelet-url", [("", "must start with https://, since it is sent the agent's token")])
    configure_logging("info", log_format)
    # The warning would come with each call, and the operator asked for no verification.
    warnings.simplefilter("ignore", InsecureRequestWarning)
    address = (host, metrics_port) if metrics_port else None
    kubelet = Kubelet(kubelet_url, verify_kubelet)
    run_agent(
        Options(
            node,
            kubeconfig,
            kubelet,
            kubelet_root,
            cgroup_root,
            cpu_folder,
            settings,
            limit_mid_pods,
            address,
        )
    )
