"""`nexus files` and `download`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from nexus.cli.connection import Connection, RunId, Token, Url, run_path
from nexus.cli.output import AsJson, in_units, note, say, say_json, say_table
from nexus.client import plans
from nexus.client.models import FileInfo
from nexus.errors import InvalidRequest, suggest
from nexus.runner.data.files import path_within, sha256_of
from nexus.runs.files import FileKind

commands = typer.Typer()


@commands.command()
def files(run_id: RunId, url: Url = None, token: Token = None, as_json: AsJson = False) -> None:
    """List a run's files: its inputs, its outputs, its checkpoint and its shipped code."""
    document = Connection(url, token).call("GET", f"{run_path(run_id)}/files")
    if as_json:
        return say_json(document)
    found = msgspec.json.decode(document, type=dict[str, list[FileInfo]])["items"]
    rows = [(each.kind.value, each.name, in_units(each.size), each.sha256) for each in found]
    return say_table([("KIND", "NAME", "SIZE", "SHA-256"), *rows]) if rows else note("The run has no files.")


@commands.command()
def download(
    run_id: RunId,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="The files to save. Default: all outputs.")
    ] = None,
    to: Annotated[Path, typer.Option(help="The folder to save them in.")] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Replace files that differ.")] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Save a run's files, and print their paths. Each is checked against its digest."""
    server = Connection(url, token)
    found = server.run(plans.files(run_id))
    if unknown := set(names or ()) - {each.name for each in found}:
        hint = suggest(min(unknown), (each.name for each in found))
        raise InvalidRequest(f"Run {run_id} has no file {min(unknown)!r}.{hint}")
    wanted = [each for each in found if (each.name in names if names else each.kind is FileKind.OUTPUT)]
    if not wanted:
        raise InvalidRequest(f"Run {run_id} has no outputs. `nexus files {run_id}` lists its other files.")
    counts, targets = Counter(each.name for each in wanted), {}
    for each in wanted:  # An input may have the name of an output, or of another input.
        is_ambiguous = counts[each.name] > 1 and each.kind is not FileKind.OUTPUT
        targets[each] = Path(path_within(str(to), f"{each.sha256[:12]}/" * is_ambiguous + each.name))
    present = {
        each for each, path in targets.items() if path.is_file() and sha256_of(str(path)) == each.sha256
    }
    for each, path in targets.items():
        if path.exists() and not (each in present or force):
            raise InvalidRequest(
                f"{path} exists, so nothing was saved. Give --to FOLDER, or --force to replace it."
            )
    for each, path in targets.items():
        if each not in present:
            server.stored_file(run_id, each.sha256, each.name).download(path)
        say(str(path))
