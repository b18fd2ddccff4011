"""`nexus submit`."""

import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
import typer

from nexus.cli.connection import (
    DEFAULT_URL,
    OUTAGE_SECONDS,
    RUNS,
    AsJson,
    Connection,
    Token,
    Url,
    read_run,
    run_path,
)
from nexus.cli.moments import is_relative, moment_of
from nexus.cli.output import EXIT_CODES, EXIT_INTERRUPTED, harmless_json, note, pass_on, say, say_json
from nexus.cli.table_options import Dates, Decimal, Encoding, HeaderLine, Separator, SheetName, hints_of
from nexus.cli.user.parameters import gather_parameters
from nexus.cli.user.row_file import RowFile
from nexus.cli.user.sweeping import await_sweep, check_rows, submit_rows
from nexus.client import Refused, RunInfo, plans
from nexus.client.keys import digest_of, is_in_run, key_for
from nexus.client.transport import Call
from nexus.errors import InvalidRequest
from nexus.runs.terminal import as_shown
from nexus.tables.cells import Columns

commands = typer.Typer()

POLL_SECONDS = 5  # A run's end is seen at once. This is how often the reason for a wait is refreshed.
SWEEPS = "Sweeps"


@commands.command()
def submit(
    algorithm: Annotated[str, typer.Argument(help="A template's name.")],
    param: Annotated[
        list[str] | None,
        typer.Option(
            "--param",
            "-p",
            metavar="KEY=VALUE",
            help="A parameter. Without a schema, valid JSON is read as JSON, and all else as text.",
        ),
    ] = None,
    file: Annotated[
        Path | None, typer.Option(help="A JSON object of parameters; - reads standard input.")
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait, and print the result. The exit code tells the outcome.")
    ] = False,
    tag: Annotated[str | None, typer.Option(help="A label to find the run by.")] = None,
    queue: Annotated[
        str | None,
        typer.Option(help="The run's queue. Default: the template's, the parent's, or else `default`."),
    ] = None,
    priority: Annotated[
        int | None, typer.Option(help="The run's priority. Within a queue, higher starts first.")
    ] = None,
    parent: Annotated[str | None, typer.Option(help="The id of the run that this one belongs to.")] = None,
    after: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Start when this run has succeeded. May be repeated."),
    ] = None,
    not_before: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="A time, as 02:00 or 2027-01-31T18:00, or a delay, as 90m."),
    ] = None,
    no_memoize: Annotated[
        bool, typer.Option("--no-memoize", help="Run even if there is a result to reuse.")
    ] = False,
    webhook: Annotated[
        str | None, typer.Option(metavar="URL", help="An address that is told when the run ends.")
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Check and store the run, but launch nothing. With --each, only print the rows."
        ),
    ] = False,
    idempotency_key: Annotated[
        str | None, typer.Option(help="The same key and request give the same run.")
    ] = None,
    each: Annotated[
        Path | None,
        typer.Option(help="One run per row of a workbook, CSV or JSON Lines file.", rich_help_panel=SWEEPS),
    ] = None,
    max_parallel: Annotated[
        int | None, typer.Option(min=1, help="The most rows to run at once.", rich_help_panel=SWEEPS)
    ] = None,
    new: Annotated[
        bool,
        typer.Option(
            "--new", help="Start a new sweep even if the same one is unfinished.", rich_help_panel=SWEEPS
        ),
    ] = False,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Resume an unfinished sweep even if its template has changed.",
            rich_help_panel=SWEEPS,
        ),
    ] = False,
    decimal: Decimal = None,
    separator: Separator = None,
    header_line: HeaderLine = None,
    encoding: Encoding = None,
    sheet: SheetName = None,
    dates: Dates = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Submit a run, or a sweep of them, and print its id.

    With --wait, the exit code is 0 for COMPLETED, 1 for FAILED, 3 for SCHEDULING_FAILED,
    4 for DEADLINE_EXCEEDED and 5 for CANCELLED. For a sweep it is 1 unless every row completed.
    """
    given = {
        "algorithm": algorithm,
        "tag": tag,
        "queue": queue,
        "priority": priority,
        "parent": parent,
        "after": after and re.split(r"[\s,]+", " ".join(after).strip()),
        "notBefore": moment_of("--not-before", not_before) if not_before else None,
        "notBeforeVaries": True if not_before and (is_relative(not_before) or is_in_run()) else None,
        "memoize": False if no_memoize else None,
        "webhook": webhook,
    }
    fields = {name: value for name, value in given.items() if value is not None}
    if "" in (
        not_before,
        parent,
        webhook,
        *map(str.strip, after or ()),
    ):  # An unset shell variable gives an empty value.
        raise InvalidRequest("--after, --not-before, --parent or --webhook is empty.")
    hints = hints_of(separator, header_line, decimal, encoding, sheet, dates)
    if not each and (max_parallel or new or resume or any(hints)):
        raise InvalidRequest("Those flags are for a sweep: give --each FILE.")
    if new and resume:
        raise InvalidRequest("Give --new or --resume, not both.")
    if each and idempotency_key:
        raise InvalidRequest(
            "A sweep needs no --idempotency-key: the same command resumes it while it is unfinished."
        )
    server = Connection(url, token)
    columns = Columns(_schema_of(server, algorithm) if param or each else None)
    parameters = gather_parameters(file, param or [], columns)
    if not each:
        return _submit_one(
            server, fields | {"parameters": parameters, "dryRun": dry_run}, idempotency_key, wait, as_json
        )

    server.patience = OUTAGE_SECONDS
    with RowFile(each) as rows:
        shared = msgspec.json.decode(parameters, type=dict[str, msgspec.Raw])
        rows.load(columns, shared, hints)
        check_rows(server, fields, rows)
        if dry_run:
            note(f"Rows: {rows.count:,}. All would be accepted, and none was submitted.")
            return pass_on((row + b"\n" for row in rows), harmless_json)
        sweep = submit_rows(server, fields, rows, max_parallel, afresh=new, despite_changes=resume)
    if wait:
        raise typer.Exit(await_sweep(server, sweep))
    return say_json(server.call("GET", plans.path_of(plans.SWEEPS, sweep.id))) if as_json else say(sweep.id)


def _schema_of(server: Connection, algorithm: str) -> dict[str, Any] | None:
    """Return the template's parameter schema.

    An unknown template gives None, and the submission then reports it.
    """
    try:
        template = server.call("GET", f"/api/v1/templates/{quote(algorithm, safe='')}")
    except Refused:
        return None
    schema: dict[str, Any] | None = (
        msgspec.json.decode(template).get("spec", {}).get("dispatch", {}).get("parameterSchema")
    )
    return schema


def _submit_one(
    server: Connection, request: dict[str, Any], key: str | None, wait: bool, as_json: bool
) -> None:
    if key and not (key.isascii() and key.isprintable()):
        raise InvalidRequest("--idempotency-key goes in a header, so it must be printable ASCII.")
    call = Call(
        "POST",
        RUNS,
        body=plans.encode(request),
        headers={"Idempotency-Key": key or key_for(digest_of(request))},
    )
    accepted = server.send(call, patience=5)
    run_id = plans.read(accepted, dict[str, str])["id"]
    if not wait:
        return say_json(accepted.content) if as_json else say(run_id)

    note(f"Submitted {run_id}.")
    document = _await(server, run_id)
    run = read_run(document)
    if run.memo_of:
        note(f"It reused the result of run {run.memo_of}. Add --no-memoize to compute it again.")
    if as_json:
        say_json(document)
    else:
        _print_outcome(server, run)
    raise typer.Exit(EXIT_CODES[run.stage])


def _await(server: Connection, run_id: str) -> bytes:
    reason = None
    try:
        while True:
            document = server.call("GET", run_path(run_id), OUTAGE_SECONDS, params={"wait": POLL_SECONDS})
            run = read_run(document)
            if run.finished:
                return document
            if run.reason and run.reason != reason:
                note(reason := run.reason)
    except KeyboardInterrupt:
        note(f"The run goes on. To stop it: nexus cancel {run_id}")
        raise typer.Exit(EXIT_INTERRUPTED) from None


def _print_outcome(server: Connection, run: RunInfo) -> None:
    if run.error:
        note(as_shown("\n".join(filter(None, (f"{run.stage}: {run.error.cause}", run.error.details)))))
    elif run.result_stored:
        pass_on(server.download(Call("GET", f"{run_path(run.id)}/result")))
    elif run.result_uri:
        say(run.result_uri)
    else:
        note(f"{run.stage}, with no result.")
