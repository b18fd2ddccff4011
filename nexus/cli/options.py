"""Generates the flags from the settings, so that each setting is declared once."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize

from nexus.settings import Settings, flag

ConfigFile = Annotated[
    Path | None, typer.Option("--config", envvar="NEXUS_CONFIG", help="A YAML or TOML file of settings.")
]


def _option(name: str) -> inspect.Parameter:
    """Return a setting's flag.

    It is taken as text and left unset by default, because the settings do the parsing and know the other
    sources.
    """
    field = Settings.model_fields[name]
    default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
    is_switch = field.annotation is bool
    shown = False if is_switch or default is None or field.default_factory else str(default)
    option = typer.Option(
        flag(name), help=field.description, show_default=shown, metavar=None if is_switch else "VALUE"
    )
    annotation = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_settings(
    commands: typer.Typer, names: Iterable[str], name: str | None = None
) -> Callable[[Callable[..., None]], None]:
    """Return a decorator that registers a command.

    The command gets the settings, and then any keyword-only options of its own.
    """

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
        commands.command(name or action.__name__, help=action.__doc__)(command)

    return register
