"""`nexus run`."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from nexus.cli.connection import Connection
from nexus.cli.user.submitting.flags import Flags, with_flags
from nexus.cli.user.submitting.signature import Signature
from nexus.cli.user.submitting.submit import fields_of, submit_as_flagged
from nexus.client import Env
from nexus.client.functions.env import is_file_name
from nexus.client.functions.shipment import Shipment, with_limits
from nexus.client.uploads import Uploads
from nexus.errors import InvalidRequest

commands = typer.Typer()

CODE = "Code"

Template = Annotated[str, typer.Option(help="The template to run on.", rich_help_panel=CODE)]
Folder = Annotated[
    Path | None,
    typer.Option(
        help="The folder to ship. Default: this one if the file is in it, or else the file's.",
        rich_help_panel=CODE,
    ),
]
Requirements = Annotated[
    list[str] | None,
    typer.Option(
        "--requirements",
        "-r",
        help="A package to install, or a requirements file. May be repeated.",
        rich_help_panel=CODE,
    ),
]
Cpu = Annotated[str | None, typer.Option(help="The CPUs for each run, as 2 or 500m.", rich_help_panel=CODE)]
Memory = Annotated[str | None, typer.Option(help="The memory for each run, as 4Gi.", rich_help_panel=CODE)]


class FunctionInFile:
    """A function that is given as FILE.py:FUNCTION, with the flags that say how it runs."""

    def __init__(
        self,
        text: str,
        template: str,
        code: Path | None,
        requirements: list[str] | None,
        cpu: str | None,
        memory: str | None,
    ) -> None:
        file, _, self._name = text.rpartition(":")
        if not (file.endswith(".py") and self._name):
            raise InvalidRequest(f"Name a file and a function in it, as in model.py:solve, and not {text!r}.")
        path = self._path = Path(file).absolute()
        self.columns = Signature(path, self._name)
        lines = [f"-r {each}" if is_file_name(each) else each for each in requirements or ()]
        folder = code or (Path() if path.resolve().is_relative_to(Path.cwd()) else path.parent)
        self._env = Env(template, folder, lines, cpu, memory)

    def added_to(self, fields: dict[str, Any], inputs: list[Path | None], uploads: Uploads) -> dict[str, Any]:
        """Pack the code without the command's `inputs`, and return the request's fields."""
        left_out = [*(str(each) for each in inputs if each), *_own_output()]
        return with_limits(
            fields | Shipment(self._env, uploads, left_out).of_file(self._path, self._name), self._env
        )


@commands.command()
@with_flags
def run(
    flags: Flags,
    function: Annotated[
        str, typer.Argument(metavar="FILE.py:FUNCTION", help="A Python file and a function in it.")
    ],
    template: Template = "python",
    code: Folder = None,
    requirements: Requirements = None,
    cpu: Cpu = None,
    memory: Memory = None,
) -> None:
    """Ship a Python function with its folder, submit a run or a sweep of it, and print the id.

    Without --url or NEXUS_URL it runs on this folder's private server. The exit codes are those of `submit`.
    """
    shipped = FunctionInFile(function, template, code, requirements, cpu, memory)
    make_fields = partial(shipped.added_to, fields_of(flags), [flags.each, flags.file])
    submit_as_flagged(
        Connection(flags.url, flags.token, may_start_server=True), flags, shipped.columns, make_fields
    )


def _own_output() -> list[str]:
    """Return the files to which this command's output is redirected.

    They are not code, and must not change the code's digest.
    """
    return [os.path.realpath(f"/dev/fd/{number}") for number in (1, 2)]
