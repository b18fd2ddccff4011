"""`nexus validate`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from nexus.cli.output import AsJson, say, say_json
from nexus.errors import InvalidRequest

commands = typer.Typer()


@commands.command()
def validate(
    paths: Annotated[list[Path], typer.Argument(exists=True, help="Manifest files, or folders of them.")],
    as_json: AsJson = False,
) -> None:
    """Check manifests as the server would, without one. The exit code is 1 if any has a problem."""
    from nexus.catalog.files import manifest_files, read_file
    from nexus.catalog.snapshot import CatalogSnapshot

    files = dict.fromkeys(
        file for path in paths for file in (manifest_files(path) if path.is_dir() else [path])
    )
    entries = [entry for file in files for entry in read_file(file)]
    if not entries:
        raise InvalidRequest(
            f"There is no template, workgroup, queue or schedule in {', '.join(map(str, paths))}."
        )
    snapshot = CatalogSnapshot(entries)
    # A folder is all that a server would see. Files alone may rely on a workgroup that is kept elsewhere.
    is_whole = any(path.is_dir() for path in paths)
    problems = snapshot.problems if is_whole else snapshot.broken
    if as_json:
        names = {
            "templates": sorted(snapshot.templates),
            "workgroups": sorted(snapshot.workgroups),
            "queues": sorted(snapshot.queues),
            "schedules": sorted(snapshot.schedules),
        }
        say_json(msgspec.json.encode(names | {"problems": problems}))
    else:
        for problem in problems:
            say(str(problem))
        say(f"{snapshot.counts} Problems: {len(problems)}.")
    raise typer.Exit(1 if problems else 0)
