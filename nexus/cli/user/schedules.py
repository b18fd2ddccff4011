"""`nexus schedule`."""

from datetime import date, datetime
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import msgspec
import typer

from nexus.cli.connection import Connection, Token, Url
from nexus.cli.output import AsJson, note, say, say_fields, say_json, say_table
from nexus.cli.user.submitting.flags import (
    Attach,
    LateAfter,
    NotifyOn,
    NotifyTo,
    ParameterFile,
    Params,
    notify_of,
)
from nexus.cli.user.submitting.parameters import attachments, gather_parameters
from nexus.cli.user.submitting.run import Cpu, Folder, FunctionInFile, Memory, Requirements, Template
from nexus.cli.user.submitting.submit import schema_of, upload
from nexus.client import schedules
from nexus.client.uploads import Uploads
from nexus.errors import InvalidRequest
from nexus.runs.schedules.records import CatchUp, Overlap
from nexus.runs.schedules.views import ScheduleInfo, TickInfo
from nexus.tables.columns import Columns

group = typer.Typer(no_args_is_help=True, help="Run a template or a function at regular times.")
commands = typer.Typer()
commands.add_typer(group, name="schedule")

Name = Annotated[str, typer.Argument(help="The schedule's name.")]


@group.command()
def create(
    name: Name,
    algorithm: Annotated[str, typer.Argument(help="A template's name, or FILE.py:FUNCTION.")],
    cron: Annotated[str, typer.Option(help="When it runs, as in '0 2 * * *' for every day at 02:00.")],
    time_zone: Annotated[str, typer.Option(help="The zone of --cron, as in Europe/Copenhagen.")] = "UTC",
    overlap: Annotated[
        Overlap, typer.Option(help="What a tick does while an earlier run is unfinished.")
    ] = "skip",
    catch_up: Annotated[CatchUp, typer.Option(help="Which ticks still run after an outage.")] = "latest",
    catch_up_limit: Annotated[int, typer.Option(help="The most ticks that `--catch-up all` runs.")] = 100,
    replace: Annotated[bool, typer.Option("--replace", help="Replace your schedule of this name.")] = False,
    param: Params = None,
    file: ParameterFile = None,
    attach: Attach = None,
    tag: Annotated[str | None, typer.Option(help="The tag of its runs.")] = None,
    queue: Annotated[str | None, typer.Option(help="The queue of its runs.")] = None,
    priority: Annotated[int | None, typer.Option(help="The priority of its runs.")] = None,
    notify: NotifyTo = None,
    notify_on: NotifyOn = None,
    late_after: LateAfter = None,
    template: Template = "python",
    code: Folder = None,
    requirements: Requirements = None,
    cpu: Cpu = None,
    memory: Memory = None,
    url: Url = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Create a schedule, which runs with your rights. A function is shipped as it is now."""
    fields: dict[str, Any] = {
        "algorithm": algorithm,
        "cron": cron,
        "timeZone": time_zone,
        "overlap": overlap,
        "catchUp": catch_up,
        "catchUpLimit": catch_up_limit,
        "tag": tag,
        "queue": queue,
        "priority": priority,
        "notify": notify_of(notify, notify_on, late_after),
    }
    shipped = None
    if ":" in algorithm or algorithm.endswith(".py"):
        shipped = FunctionInFile(algorithm, template, code, requirements, cpu, memory)
    elif code or requirements or cpu or memory or template != "python":
        raise InvalidRequest("Those flags are for a function: give FILE.py:FUNCTION in place of a template.")
    server, uploads = Connection(url, token, may_start_server=bool(shipped)), Uploads()
    columns = shipped.columns if shipped else Columns(schema_of(server, algorithm) if param else None)
    parameters = gather_parameters(file, param or [], columns, attachments(attach or [], uploads))
    fields = shipped.added_to(fields, [file], uploads) if shipped else fields
    upload(server, uploads)
    _show(server.run(schedules.put(name, fields | {"parameters": parameters}, replace)), as_json)


@group.command("list")
def list_schedules(url: Url = None, token: Token = None, as_json: AsJson = False) -> None:
    """List the schedules, each with its next time and its last outcome."""
    found = Connection(url, token).run(schedules.list_all())
    for problem in found.problems:
        note(f"Not in force: {problem}")
    if as_json:
        return say_json(msgspec.json.encode(found.items))
    if not found.items:
        return note("No schedules.")
    rows = [
        (
            each.name,
            _what_runs(each),
            each.spec.cron,
            each.spec.time_zone,
            _in_zone(each.next[0], each) if each.next else each.state,
            _outcome(each.ticks[0]) if each.ticks else "-",
            each.reason or "",
        )
        for each in found.items
    ]
    return say_table([("SCHEDULE", "RUNS", "CRON", "ZONE", "NEXT", "LAST", "NOTE"), *rows])


@group.command()
def show(
    name: Name,
    ticks: Annotated[int, typer.Option(min=0, help="The most past ticks to show.")] = 10,
    url: Url = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Show a schedule, its next times and what became of its last ticks."""
    server = Connection(url, token)
    found = server.run(schedules.info(name))
    _show(msgspec.structs.replace(found, ticks=server.run(schedules.ticks(name, ticks))), as_json)


@group.command()
def pause(name: Name, url: Url = None, token: Token = None) -> None:
    """Stop a schedule's ticks. Its unfinished runs go on."""
    Connection(url, token).run(schedules.act(name, "pause"))
    say(f"Schedule {name} is paused.")


@group.command()
def resume(name: Name, url: Url = None, token: Token = None) -> None:
    """Let a paused schedule tick again. The ticks of the pause are left out."""
    found = Connection(url, token).run(schedules.act(name, "resume"))
    say(f"Schedule {name} runs next at {_in_zone(found.next[0], found)}.")


@group.command()
def run(name: Name, url: Url = None, token: Token = None) -> None:
    """Submit a schedule's run now, and print its id."""
    say(Connection(url, token).run(schedules.run_now(name)))


@group.command()
def backfill(
    name: Name,
    start: Annotated[str, typer.Option("--from", help="The first day, or a time, in the schedule's zone.")],
    end: Annotated[
        str | None, typer.Option("--to", help="The last day, or a time to stop before. Default: now.")
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Run each tick of a past period that has no run, as one sweep, and print the sweep's id."""
    period = _day_or_time("--from", start), None if end is None else _day_or_time("--to", end)
    done = Connection(url, token).run(schedules.backfill(name, *period))
    note(f"Ticks submitted: {done.submitted:,}. Ticks that had a run already: {done.existing:,}.")
    if done.sweep:
        say(done.sweep)


@group.command()
def delete(name: Name, url: Url = None, token: Token = None) -> None:
    """Delete a schedule. Its runs stay, and unfinished ones go on."""
    Connection(url, token).run(schedules.delete(name))
    say(f"Schedule {name} is deleted.")


def _show(found: ScheduleInfo, as_json: bool) -> None:
    if as_json:
        return say_json(msgspec.json.encode(found))
    spec, notify = found.spec, found.spec.notify
    events: list[str] = [each for each in notify.events if each != "late"] if notify else []
    events += [f"late after {notify.late_after_seconds:,} s"] if notify and notify.late_after_seconds else []
    fields = {
        "Schedule": found.name,
        "Runs": _what_runs(found),
        "When": f"{found.description} ({spec.cron}), in {spec.time_zone}",
        "State": ". ".join(filter(None, (found.state, found.reason))),
        "Parameters": bytes(spec.parameters).decode(),
        "Overlap": spec.overlap,
        "Catch-up": spec.catch_up + f", at most {spec.catch_up_limit}" * (spec.catch_up == "all"),
        "Queue": spec.queue,
        "Notifies": f"{', '.join(notify.to)} on {', '.join(events)}" if notify else None,
        "Owner": "its manifest" if found.from_manifest else found.owner,
        "Next": "\n".join(_in_zone(each, found) for each in found.next),
    }
    say_fields(fields, label_width=12)
    if found.ticks:
        rows = [
            (_in_zone(each.at, found), each.trigger, _outcome(each), each.run or "-", _remark(each, found))
            for each in found.ticks
        ]
        say("")
        say_table([("TICK", "TRIGGER", "OUTCOME", "RUN", "WHY"), *rows])
    return None


def _what_runs(found: ScheduleInfo) -> str:
    return (found.spec.code and found.spec.code.function) or found.spec.algorithm


def _outcome(tick: TickInfo) -> str:
    return tick.status or tick.outcome


def _remark(tick: TickInfo, found: ScheduleInfo) -> str:
    span = tick.last_at and f"{tick.count:,} ticks, until {_in_zone(tick.last_at, found)}."
    return " ".join(filter(None, (span, tick.reason, tick.retried_by and f"(retried as {tick.retried_by})")))


def _in_zone(text: str, found: ScheduleInfo) -> str:
    return f"{datetime.fromisoformat(text).astimezone(ZoneInfo(found.spec.time_zone)):%a %Y-%m-%d %H:%M %Z}"


def _day_or_time(flag: str, text: str) -> date:
    try:
        return datetime.fromisoformat(text) if ":" in text else date.fromisoformat(text)
    except ValueError:
        raise InvalidRequest(
            f"{flag} takes a day such as 2027-01-31 or a time such as 2027-01-31T18:00, not {text!r}."
        ) from None
