"""`nexus submit`."""

import re
import sys
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
import typer

from nexus.cli.connection import OUTAGE_SECONDS, Connection, read_run, run_path
from nexus.cli.moments import is_relative, moment_of
from nexus.cli.output import EXIT_CODES, EXIT_INTERRUPTED, harmless_json, note, pass_on, say, say_json
from nexus.cli.table_options import hints_of
from nexus.cli.user.submitting.flags import Flags, notify_of, with_flags
from nexus.cli.user.submitting.parameters import attachments, gather_parameters
from nexus.cli.user.submitting.row_file import RowFile
from nexus.cli.user.submitting.rows import check_rows, submit_rows
from nexus.cli.user.submitting.signature import Signature
from nexus.cli.user.sweep_output import Format, await_sweep, require_printable
from nexus.client import Refused, RunInfo, plans
from nexus.client.keys import digest_of, is_in_run, key_for
from nexus.client.transport import Call
from nexus.client.uploads import Uploads
from nexus.errors import InvalidRequest
from nexus.runs.text.terminal import as_shown
from nexus.tables.columns import Columns
from nexus.tables.lines import Hints

commands = typer.Typer()

POLL_SECONDS = 5  # A run's end is seen at once. This is how often the reason for a wait is refreshed.
UPLOAD_PATIENCE_SECONDS = 10


@commands.command()
@with_flags
def submit(flags: Flags, algorithm: Annotated[str, typer.Argument(help="A template's name.")]) -> None:
    """Submit a run, or a sweep of them, and print its id.

    With --wait, the exit code is 0 for COMPLETED, 1 for FAILED, 3 for SCHEDULING_FAILED,
    4 for DEADLINE_EXCEEDED and 5 for CANCELLED. For a sweep it is 1 unless every row completed.
    """
    fields, server = fields_of(flags), Connection(flags.url, flags.token)
    schema = schema_of(server, algorithm) if flags.param or flags.each else None
    submit_as_flagged(server, flags, Columns(schema), lambda _: {"algorithm": algorithm} | fields)


def fields_of(flags: Flags) -> dict[str, Any]:
    """Check the flags, and return the fields that they give to each run's request."""
    after, not_before = flags.after, flags.not_before
    # An unset shell variable gives an empty value.
    if "" in (not_before, flags.parent, flags.webhook, *map(str.strip, after or ())):
        raise InvalidRequest("--after, --not-before, --parent or --webhook is empty.")
    is_for_sweep = flags.max_parallel or flags.new or flags.resume or flags.output_format is not Format.JSONL
    if not flags.each and (is_for_sweep or any(_hints(flags))):
        raise InvalidRequest("Those flags are for a sweep: give --each FILE.")
    if flags.new and flags.resume:
        raise InvalidRequest("Give --new or --resume, not both.")
    if flags.each and flags.idempotency_key:
        raise InvalidRequest(
            "A sweep needs no --idempotency-key: the same command resumes it while it is unfinished."
        )
    require_printable(flags.output_format)
    given = {
        "tag": flags.tag,
        "queue": flags.queue,
        "priority": flags.priority,
        "parent": flags.parent,
        "after": after and re.split(r"[\s,]+", " ".join(after).strip()),
        "despiteFailures": flags.despite_failures or None,
        "notBefore": moment_of("--not-before", not_before) if not_before else None,
        "notBeforeVaries": True if not_before and (is_relative(not_before) or is_in_run()) else None,
        "memoize": False if flags.no_memoize else None,
        "webhook": flags.webhook,
        "notify": notify_of(flags.notify, flags.notify_on, flags.late_after),
    }
    return {name: value for name, value in given.items() if value is not None}


def submit_as_flagged(
    server: Connection, flags: Flags, columns: Columns, make_fields: Callable[[Uploads], dict[str, Any]]
) -> None:
    """Submit one run or, with `--each`, a sweep.

    `make_fields` is called once the attached files are known, and may add uploads of its own.
    """
    uploads = Uploads()
    attached = attachments(flags.attach or [], uploads)
    parameters = gather_parameters(flags.file, flags.param or [], columns, attached)
    fields = make_fields(uploads)
    if not flags.each:
        upload(server, uploads)
        request = fields | {"parameters": parameters, "dryRun": flags.dry_run}
        return _submit_one(server, request, flags.idempotency_key, flags.wait, flags.as_json)

    with RowFile(flags.each) as rows:
        if isinstance(columns, Signature):
            columns.require_known(rows.guess_types(columns, _hints(flags)))
        rows.load(columns, msgspec.json.decode(parameters, type=dict[str, msgspec.Raw]), _hints(flags))
        upload(server, uploads)
        server.patience = OUTAGE_SECONDS
        check_rows(server, fields, rows)
        if flags.dry_run:
            note(f"Rows: {rows.count:,}. All would be accepted, and none was submitted.")
            return pass_on((row + b"\n" for row in rows), harmless_json)
        sweep = submit_rows(
            server, fields, rows, flags.max_parallel, afresh=flags.new, despite_changes=flags.resume
        )
    if flags.wait:
        raise typer.Exit(await_sweep(server, sweep, flags.output_format, has_own_code="code" in fields))
    return (
        say_json(server.call("GET", plans.path_of(plans.SWEEPS, sweep.id)))
        if flags.as_json
        else say(sweep.id)
    )


def _hints(flags: Flags) -> Hints:
    return hints_of(
        flags.separator, flags.header_line, flags.decimal, flags.encoding, flags.sheet, flags.dates
    )


def upload(server: Connection, uploads: Uploads) -> None:
    usual, server.patience = server.patience, UPLOAD_PATIENCE_SECONDS
    server.run(uploads.send())
    server.patience = usual


def schema_of(server: Connection, algorithm: str) -> dict[str, Any] | None:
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
        plans.RUNS,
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
        if server.run(plans.outputs(server, run.id)):
            sys.stdout.flush()
            note(f"To save its files: nexus download {run.id}")
    elif run.result_uri:
        say(run.result_uri)
    else:
        note(f"{run.stage}, with no result.")
