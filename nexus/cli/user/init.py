"""`nexus init`."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from nexus.cli.output import say
from nexus.errors import InvalidRequest

commands = typer.Typer()

_NEXT_STEPS = """Wrote {names} to {name}/. Start a server:

    nexus serve --templates {name}

Then, in a second terminal:

    nexus submit {name} -p monthly=200 -p years=10 --wait
    nexus submit {name} --each {name}/scenarios.csv --wait"""


@commands.command()
def init(
    name: Annotated[str, typer.Argument(help="The name of the algorithm, and of its new folder.")],
) -> None:
    """Write a small working algorithm, with its template, a Dockerfile and scenarios to sweep."""
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise InvalidRequest(
            f"{name!r} cannot name a template. Use lower-case letters, digits and -, as in my-model."
        )
    folder = Path(name)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InvalidRequest(f"{name} exists already, and was left alone. Choose another name.")
    folder.mkdir(exist_ok=True)
    sources = sorted(
        (each for each in (files("nexus.cli.user") / "starter").iterdir() if each.is_file()), key=str
    )
    for source in sources:
        (folder / source.name).write_text(source.read_text("utf-8").replace("__NAME__", name), "utf-8")
    say(_NEXT_STEPS.format(name=name, names=", ".join(source.name for source in sources)))
