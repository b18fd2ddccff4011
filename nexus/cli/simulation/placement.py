"""`nexus placement serve` and `nexus place`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from nexus.cli.output import say, say_json, show_version
from nexus.cli.user.why import say_nodes
from nexus.errors import InvalidRequest, SetupError
from nexus.extender.config import ConfigFile
from nexus.extender.messages import ServerRequest
from nexus.extender.pipego import decide
from nexus.logs import configure_logging
from nexus.tables.opening import name_of, opened
from nexus.templates.fields import faults_of, refusal

commands = typer.Typer()
placement = typer.Typer(no_args_is_help=True, help="Offer the placement engine to other schedulers.")
commands.add_typer(placement, name="placement")

MAX_REQUEST_CHARACTERS = 64 << 20

Config = Annotated[
    Path, typer.Option("--config-file", "-c", help="pipego's config file, or a placement file.")
]


@placement.command(context_settings={"help_option_names": ["-h", "--help"]})
def serve(
    config_file: Config,
    listen_url: Annotated[
        str | None, typer.Option("--listen-url", "-l", metavar="HOST:PORT", help="Serve pipego's gRPC here.")
    ] = None,
    extender_url: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT[/PATH]", help="Serve kube-scheduler's extender protocol here."),
    ] = None,
    kubeconfig: Annotated[
        Path | None,
        typer.Option(help="Watch this cluster, to show the extender's plugins how full nodes are."),
    ] = None,
    in_cluster: Annotated[
        bool, typer.Option("--in-cluster", help="Watch the cluster that this runs in.")
    ] = False,
    shard: Annotated[
        str, typer.Option(help="The name by which the extender's plugins know the cluster.")
    ] = "cluster",
    version: Annotated[
        bool, typer.Option("--version", "-v", callback=show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Choose nodes for pipego's clients or for kube-scheduler. A changed config file is reloaded."""
    from nexus.extender import serve as service
    from nexus.kube.cluster import Cluster

    if not (listen_url or extender_url):
        raise SetupError("Give --listen-url, --extender-url or both.")
    if (kubeconfig or in_cluster) and not extender_url:
        raise SetupError("--kubeconfig and --in-cluster are for --extender-url.")
    listen = service.Address.parse("--listen-url", listen_url) if listen_url else None
    extender = service.Address.parse("--extender-url", extender_url) if extender_url else None
    service.serve(
        _load(config_file), listen, extender, Cluster(kubeconfig) if kubeconfig or in_cluster else None, shard
    )


@commands.command()
def place(
    request: Annotated[Path, typer.Argument(help="A pipego request as JSON; - reads standard input.")],
    config_file: Config,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show how each node was filtered and scored, on standard error.")
    ] = False,
) -> None:
    """Answer one pipego request, as {"name": …, "error": …}. It exits 0 with an `error` too."""
    with redirect_stdout(sys.stderr):
        policy = _load(config_file).policy
        decision = decide(policy, _read_request(request))
        for verdicts in decision.rounds if explain else ():
            say_nodes(verdicts, [each.name for each in policy.scorers])
            say("")
    say_json(decision.reply.model_dump_json().encode())


def _load(path: Path) -> ConfigFile:
    configure_logging("info")
    file = ConfigFile(path)
    file.require_good()
    return file


def _read_request(path: Path) -> ServerRequest:
    with opened(path) as file:
        text = file.read(MAX_REQUEST_CHARACTERS + 1)
    if len(text) > MAX_REQUEST_CHARACTERS:
        raise InvalidRequest(f"{name_of(path)} is larger than {MAX_REQUEST_CHARACTERS >> 20} MiB.")
    try:
        return ServerRequest.model_validate_json(text)
    except ValidationError as error:
        raise refusal(name_of(path), faults_of(error, "")) from None
