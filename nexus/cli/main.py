"""The command's entry point. A module is imported only when one of its commands is called."""

import gc
import importlib
import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from nexus.cli.output import EXIT_ERROR, note, show_version
from nexus.errors import NexusError
from nexus.redaction import without_credentials

_MODULES = {
    "serve": "operate",
    "worker": "operate",
    "migrate": "operate",
    "backup": "backup",
    "restore": "backup",
    "audit": "operate",
    "doctor": "operate",
    "token": "tokens",
    "shards": "fleet",
    "cordon": "fleet",
    "drain": "fleet",
    "uncordon": "fleet",
    "queues": "queues",
    "pause": "queues",
    "resume": "queues",
    "validate": "validate",
    "init": "init",
    "submit": "submit",
    "sweeps": "sweeps",
    "results": "sweeps",
    "get": "runs",
    "why": "why",
    "list": "runs",
    "logs": "runs",
    "priority": "runs",
    "cancel": "selections",
    "retry": "selections",
    "release": "selections",
    "delete": "selections",
    "webhooks": "webhooks",
    "export": "export",
    "simulate": "simulate",
    "placement": "placement",
    "place": "placement",
    "agent": "agent",
}


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"nexus.cli.{_MODULES[cmd_name]}")
        return typer.main.get_group(module.commands).commands[cmd_name]

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # As from `| head`; the framework ends quietly on it.
            raise
        except (NexusError, OSError, UnicodeEncodeError) as error:
            is_argument = isinstance(error, UnicodeEncodeError) and "surrogates" in error.reason
            message = "An argument is not valid UTF-8." if is_argument else without_credentials(str(error))
            note(f"nexus: {message}")
            raise typer.Exit(EXIT_ERROR) from None


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run algorithms as Kubernetes Jobs or local processes, and never lose one."""
    # By default, collections are a fifth of the time that a server takes to start.
    gc.set_threshold(20_000, 20, 20)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Others' text may not fit this terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
