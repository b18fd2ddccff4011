"""The operator's commands. Their flags are made from the settings, which are declared once."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize

from nexus.cli.output import say
from nexus.logs import configure_logging
from nexus.settings import Settings, flag

commands = typer.Typer()

ConfigFile = Annotated[
    Path | None, typer.Option("--config", envvar="NEXUS_CONFIG", help="A YAML or TOML file of settings.")
]


def _option(name: str) -> inspect.Parameter:
    """Taken as text and left unset by default: the settings do the parsing, and know the other sources."""
    field = Settings.model_fields[name]
    default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
    is_switch = field.annotation is bool
    shown = False if is_switch or default is None or field.default_factory else str(default)
    option = typer.Option(
        flag(name), help=field.description, show_default=shown, metavar=None if is_switch else "VALUE"
    )
    annotation = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _with_settings(names: Iterable[str]) -> Callable[[Callable[..., None]], None]:
    """The action gets the settings, and then any keyword-only options of its own."""

    def register(action: Callable[..., None]) -> None:
        own = list(inspect.signature(action).parameters.values())[1:]

        def command(config: Path | None, **flags: Any) -> None:
            options = {parameter.name: flags.pop(parameter.name) for parameter in own}
            given = {name: value for name, value in flags.items() if value is not None}
            action(Settings.load(given, config), **options)

        config = inspect.Parameter(
            "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ConfigFile
        )
        parameters = [*own, config, *map(_option, names)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        commands.command(action.__name__, help=action.__doc__)(command)

    return register


@_with_settings(Settings.model_fields)
def serve(settings: Settings) -> None:
    """Run the API and, without --redis-url, the whole pipeline in the same process.

    Each flag is also a NEXUS_… variable, such as NEXUS_MAX_PENDING, and a key of the --config file.
    """
    from nexus.server import serve

    configure_logging(settings.log_level)
    serve.serve(settings)


@_with_settings(Settings.model_fields)
def worker(settings: Settings) -> None:
    """Run a share of the pipeline, beside servers that have the same --database-url and --redis-url.

    It takes the flags of `serve`, so that both can read one --config file, and ignores those about the API.
    """
    from nexus.server.worker import work

    configure_logging(settings.log_level)
    work(settings)


@_with_settings(["data", "database_url", "shards", "local_shard", "namespace"])
def audit(
    settings: Settings,
    *,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete the unknown and leftover Jobs, even those that run.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare the database with the shards: leftover Jobs, unknown Jobs, and runs without a Job."""
    from nexus.cli.audit import run_audit

    configure_logging("error")
    run_audit(settings, deletes=delete, as_json=as_json)


@_with_settings(["data", "database_url"])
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
