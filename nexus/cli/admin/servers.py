"""`nexus serve`, `worker`, `migrate`, `audit` and `doctor`, which all take a server's settings."""

from contextlib import closing
from typing import Annotated

import structlog
import typer

from nexus.cli.options import with_settings
from nexus.cli.output import AsJson, say
from nexus.logs import configure_logging
from nexus.settings import Settings
from nexus.settings.sources import unknown_variables

commands = typer.Typer()


def _start_logging(settings: Settings) -> None:
    configure_logging(settings.log_level, settings.log_format)
    for detail in unknown_variables(Settings.model_fields):
        structlog.get_logger().warning("unknown_variable", detail=detail)


@with_settings(commands, Settings.model_fields)
def serve(settings: Settings) -> None:
    """Run the API and, without --redis-url, the whole pipeline in the same process.

    Each flag is also a NEXUS_… variable, such as NEXUS_MAX_PENDING, and a key of the --config file.
    """
    from nexus.server import serve

    _start_logging(settings)
    serve.serve(settings)


@with_settings(commands, Settings.model_fields)
def worker(settings: Settings) -> None:
    """Run a share of the pipeline, beside servers that have the same --database-url and --redis-url.

    It takes the flags of `serve`, so that both can read one --config file, and ignores those about the API.
    """
    from nexus.server.worker import work

    _start_logging(settings)
    work(settings)


@with_settings(
    commands, ["data", "database_url", "shards", "standalone", "kubeconfig", "local_shard", "namespace"]
)
def audit(
    settings: Settings,
    *,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete the unknown and leftover Jobs, even those that run.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compare the database with the shards: leftover Jobs, unknown Jobs, and runs without a Job."""
    from nexus.cli.admin.audit import run_audit

    configure_logging("error")
    run_audit(settings, deletes=delete, as_json=as_json)


@with_settings(commands, Settings.model_fields)
def doctor(settings: Settings, *, as_json: AsJson = False) -> None:
    """Check all that these settings point at, and say how to fix what is wrong.

    Give it the flags, variables or --config file of the server or worker. The exit code is 1 on a failure.
    """
    from nexus.cli.admin.doctor import run_doctor

    configure_logging("error")
    run_doctor(settings, as_json=as_json)


@with_settings(commands, ["data", "database_url"])
def migrate(settings: Settings) -> None:
    """Create the database's tables, or upgrade them to this release."""
    from nexus.store.database import Database
    from nexus.store.migrate import upgrade

    if not settings.database_url:
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    with closing(Database(settings.effective_database_url)) as database:
        before, after = upgrade(database)
    news = "is already at" if before == after else "was upgraded to"
    say(f"{database.description} {news} schema {after}.")
