"""`nexus cancel`, `retry`, `release` and `delete`, which take runs by id or by filter."""

import getpass
import sys
from typing import Annotated, Any

import msgspec
import typer

from nexus.cli.connection import AsJson, Connection, Token, Url, read_run, run_path
from nexus.cli.output import EXIT_ERROR, note, say, say_json
from nexus.cli.user.runs import Algorithm, Held, Parent, Queue, Stages, Sweep, Tag
from nexus.cli.user.sweeping import sweep_id_of
from nexus.client import plans
from nexus.client.models import Handled
from nexus.errors import InvalidRequest
from nexus.runs.stages import Propagation, Stage

commands = typer.Typer()

MAX_REFUSALS_SHOWN = 10

RunIds = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="Runs' ids, in place of filters.")
]


@commands.command()
def cancel(
    run_ids: RunIds = None,
    sweep: Sweep = None,
    tag: Tag = None,
    algorithm: Algorithm = None,
    queue: Queue = None,
    parent: Parent = None,
    stage: Stages = None,
    held: Held = False,
    reason: Annotated[str | None, typer.Option(help="A reason, which is kept with the run.")] = None,
    policy: Annotated[
        Propagation, typer.Option(case_sensitive=False, help="Orphan leaves the run's children running.")
    ] = Propagation.BACKGROUND,
    url: Url = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Cancel runs and their descendants."""
    server, body = (
        Connection(url, token),
        {"initiator": _user_name(), "reason": reason, "cancellationPolicy": policy.value},
    )
    selection = _selection(
        server,
        run_ids,
        sweep=sweep,
        tag=tag,
        algorithm=algorithm,
        queue=queue,
        parent=parent,
        stages=stage,
        held=held,
    )
    if run_ids and len(run_ids) == 1:
        document = server.call("POST", f"{run_path(run_ids[0])}/cancel", json=body)
        run = read_run(document)
        fate = "is CANCELLED" if run.stage is Stage.CANCELLED else f"had already ended {run.stage}"
        return say_json(document) if as_json else say(f"{run.id} {fate}.")
    handled = server.run(plans.handle_all("cancel", selection, **body))
    count = sum(stage == Stage.CANCELLED for stage in handled.done.values())
    return _report(handled, f"Runs cancelled: {count:,}.", as_json)


@commands.command()
def retry(
    run_ids: RunIds = None,
    sweep: Sweep = None,
    tag: Tag = None,
    algorithm: Algorithm = None,
    queue: Queue = None,
    parent: Parent = None,
    stage: Stages = None,
    url: Url = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Submit runs again, with the template as it is now, and print the new ids.

    A filter without --stage takes the runs that failed or were cancelled.
    """
    server = Connection(url, token)
    selection = _selection(
        server, run_ids, sweep=sweep, tag=tag, algorithm=algorithm, queue=queue, parent=parent, stages=stage
    )
    handled = server.run(plans.handle_all("retry", selection))
    hint = (
        f" To await them: nexus results --sweep {selection['sweep']} --wait" if sweep and handled.done else ""
    )
    note(f"Runs retried: {len(handled.done):,}.{hint}")
    _report(handled, "\n".join(handled.done.values()), as_json)


@commands.command()
def release(
    run_ids: RunIds = None,
    sweep: Sweep = None,
    tag: Tag = None,
    algorithm: Algorithm = None,
    queue: Queue = None,
    parent: Parent = None,
    stage: Stages = None,
    held: Annotated[
        bool, typer.Option("--held", help="Select all runs that are held since a restore.")
    ] = False,
    url: Url = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Release runs that have been held since the database was restored."""
    server = Connection(url, token)
    filters = {"sweep": sweep, "tag": tag, "algorithm": algorithm, "queue": queue, "parent": parent}
    handled = server.run(
        plans.handle_all("release", _selection(server, run_ids, **filters, stages=stage, held=held))
    )
    _report(handled, f"Runs released: {len(handled.done):,}.", as_json)


@commands.command()
def delete(
    run_ids: RunIds = None,
    sweep: Sweep = None,
    tag: Tag = None,
    algorithm: Algorithm = None,
    queue: Queue = None,
    parent: Parent = None,
    stage: Stages = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even on a terminal.")] = False,
    url: Url = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Delete finished runs for good, with their parameters, results, logs and history."""
    server = Connection(url, token)
    selection = _selection(
        server, run_ids, sweep=sweep, tag=tag, algorithm=algorithm, queue=queue, parent=parent, stages=stage
    )
    if sweep and sweep.lower() == "last":  # Each repeat of the command would take one more sweep.
        raise InvalidRequest(f"Name the sweep to delete by its id. The last is {selection['sweep']}.")
    if not (run_ids or yes) and sys.stdin.isatty():
        typer.confirm("Delete every finished run that matches, for good?", abort=True, err=True)
    handled = server.run(plans.handle_all("delete", selection))
    _report(handled, f"Runs deleted: {len(handled.done):,}.", as_json)


def _selection(server: Connection, run_ids: list[str] | None, **filters: Any) -> dict[str, Any]:
    # An unset shell variable gives an empty filter. Ignoring it would select more runs.
    if "" in filters.values():
        raise InvalidRequest("A filter is empty.")
    given = {name: value for name, value in filters.items() if value}
    if bool(run_ids) == bool(given):
        raise InvalidRequest(
            "Give either ids, or filters such as --sweep, --tag, --algorithm, --queue, --parent and --stage."
        )
    for run_id in run_ids or ():
        run_path(run_id)
    if "sweep" in given:
        given["sweep"] = sweep_id_of(server, given["sweep"])
    return given or {"ids": run_ids}


def _report(handled: Handled, text: str, as_json: bool) -> None:
    if as_json:
        say_json(msgspec.json.encode({"done": handled.done, "refused": handled.refused}))
    elif text:
        say(text)
    if handled.refused:
        reasons = list(dict.fromkeys(handled.refused.values()))[:MAX_REFUSALS_SHOWN]
        note("\n".join([f"Runs refused: {len(handled.refused):,}.", *reasons]))
        raise typer.Exit(EXIT_ERROR)


def _user_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return None
