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
    "serve": "admin.servers",
    "worker": "admin.servers",
    "migrate": "admin.servers",
    "backup": "admin.backup",
    "restore": "admin.backup",
    "audit": "admin.servers",
    "doctor": "admin.servers",
    "token": "admin.tokens",
    "shards": "admin.fleet",
    "cordon": "admin.fleet",
    "drain": "admin.fleet",
    "uncordon": "admin.fleet",
    "queues": "admin.queues",
    "pause": "admin.queues",
    "resume": "admin.queues",
    "usage": "admin.usage_and_changes",
    "changes": "admin.usage_and_changes",
    "login": "user.login",
    "logout": "user.login",
    "validate": "user.validate",
    "init": "user.init",
    "run": "user.submitting.run",
    "submit": "user.submitting.submit",
    "sweeps": "user.sweeps",
    "results": "user.sweeps",
    "schedule": "user.schedules",
    "get": "user.runs",
    "why": "user.why",
    "runners": "user.runners",
    "list": "user.runs",
    "logs": "user.runs",
    "stack": "user.runs",
    "files": "user.files",
    "download": "user.files",
    "priority": "user.runs",
    "requeue": "user.runs",
    "cancel": "user.selections",
    "retry": "user.selections",
    "release": "user.selections",
    "delete": "user.selections",
    "webhooks": "admin.webhooks",
    "destinations": "admin.webhooks",
    "export": "simulation.export",
    "simulate": "simulation.simulate",
    "placement": "simulation.placement",
    "place": "simulation.placement",
    "agent": "admin.agent",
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
        except BrokenPipeError:  # A pipe to `| head` raises this, and the framework ends quietly on it.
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
    # By default, garbage collections take a fifth of the time that a server needs to start.
    gc.set_threshold(20_000, 20, 20)
    # Text that others wrote may not fit this terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
