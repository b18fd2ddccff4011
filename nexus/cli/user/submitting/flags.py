"""The flags that `nexus submit` and `nexus run` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from nexus.cli.connection import Token, Url
from nexus.cli.flag_sets import with_flag_set
from nexus.cli.moments import span_of
from nexus.cli.output import AsJson
from nexus.cli.table_options import Dates, Decimal, Encoding, HeaderLine, Separator, SheetName
from nexus.cli.user.sweep_output import Format
from nexus.client.submitting import notify_field

SWEEPS = "Sweeps"
NOTIFICATIONS = "Notifications"

Params = Annotated[
    list[str] | None,
    typer.Option(
        "--param",
        "-p",
        metavar="KEY=VALUE",
        help="A parameter. Without a schema, valid JSON is read as JSON, and all else as text.",
    ),
]
ParameterFile = Annotated[
    Path | None, typer.Option(help="A JSON object of parameters; - reads standard input.")
]
Attach = Annotated[
    list[str] | None, typer.Option(metavar="NAME=PATH", help="Send a file as the parameter NAME.")
]
NotifyTo = Annotated[
    list[str] | None,
    typer.Option(
        metavar="DESTINATION", help="Notify this destination. May be repeated.", rich_help_panel=NOTIFICATIONS
    ),
]
NotifyOn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="EVENTS",
        help="Any of failure, success, missed and late, with commas. Default: all but success.",
        rich_help_panel=NOTIFICATIONS,
    ),
]
LateAfter = Annotated[
    str | None,
    typer.Option(
        metavar="SPAN", help="Notify if it has not finished after, say, 2h.", rich_help_panel=NOTIFICATIONS
    ),
]


def notify_of(
    to: list[str] | None, events: list[str] | None, late_after: str | None
) -> dict[str, Any] | None:
    return notify_field(to, events, None if late_after is None else span_of("--late-after", late_after))


@dataclass(frozen=True)
class Flags:
    param: Params = None
    file: ParameterFile = None
    attach: Attach = None
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait, and print the result. The exit code tells the outcome.")
    ] = False
    tag: Annotated[str | None, typer.Option(help="A label to find the run by.")] = None
    queue: Annotated[
        str | None,
        typer.Option(help="The run's queue. Default: the template's, the parent's, or else `default`."),
    ] = None
    priority: Annotated[
        int | None, typer.Option(help="The run's priority. Within a queue, higher starts first.")
    ] = None
    parent: Annotated[str | None, typer.Option(help="The id of the run that this one belongs to.")] = None
    after: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Start when this run or sweep has succeeded. May be repeated."),
    ] = None
    despite_failures: Annotated[
        bool, typer.Option("--despite-failures", help="Start after a sweep even if some of its rows failed.")
    ] = False
    not_before: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="A time, as 02:00 or 2027-01-31T18:00, or a delay, as 90m."),
    ] = None
    no_memoize: Annotated[
        bool, typer.Option("--no-memoize", help="Run even if there is a result to reuse.")
    ] = False
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", help="An address that is told when the run ends.")
    ] = None
    notify: NotifyTo = None
    notify_on: NotifyOn = None
    late_after: LateAfter = None
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Check and store the run, but launch nothing. With --each, only print the rows."
        ),
    ] = False
    idempotency_key: Annotated[
        str | None, typer.Option(help="The same key and request give the same run.")
    ] = None
    each: Annotated[
        Path | None,
        typer.Option(help="One run per row of a workbook, CSV or JSON Lines file.", rich_help_panel=SWEEPS),
    ] = None
    max_parallel: Annotated[
        int | None, typer.Option(min=1, help="The most rows to run at once.", rich_help_panel=SWEEPS)
    ] = None
    new: Annotated[
        bool,
        typer.Option(
            "--new", help="Start a new sweep even if the same one is unfinished.", rich_help_panel=SWEEPS
        ),
    ] = False
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Resume an unfinished sweep even if its template or code has changed.",
            rich_help_panel=SWEEPS,
        ),
    ] = False
    output_format: Annotated[
        Format,
        typer.Option(
            "--format", case_sensitive=False, help="How --wait prints the results.", rich_help_panel=SWEEPS
        ),
    ] = Format.JSONL
    decimal: Decimal = None
    separator: Separator = None
    header_line: HeaderLine = None
    encoding: Encoding = None
    sheet: SheetName = None
    dates: Dates = None
    url: Url = None
    token: Token = None
    as_json: AsJson = False


with_flags = with_flag_set(Flags)
