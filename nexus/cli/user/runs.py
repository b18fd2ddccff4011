"""`nexus get`, `list`, `logs`, `stack`, `priority` and `requeue`."""

import codecs
from typing import Annotated

import msgspec
import typer

from nexus.cli.connection import OUTAGE_SECONDS, Connection, RunId, Token, Url, read_run, run_path
from nexus.cli.output import AsJson, in_units, local_time, note, say, say_fields, say_json, say_log, say_table
from nexus.cli.user.filter_flags import Filters, with_filters
from nexus.client import plans
from nexus.client.models import RunInfo
from nexus.client.transport import Call
from nexus.runs.code import WhatRan
from nexus.runs.stages import Stage
from nexus.runs.text.terminal import as_shown

commands = typer.Typer()

PAGE_SIZE = 1000


class _Page(msgspec.Struct, rename="camel"):
    items: list[msgspec.Raw]
    next_cursor: str | None


@commands.command()
def get(run_id: RunId, url: Url = None, token: Token = None, as_json: AsJson = False) -> None:
    """Show a run: where it is and why, or how it ended."""
    document = Connection(url, token).call("GET", run_path(run_id))
    if as_json:
        return say_json(document)
    run = read_run(document)
    fields = {
        "Run": run.id,
        "Algorithm": run.algorithm,
        "Status": run.status,
        "Stage": run.stage,
        "Reason": run.reason,
        "Queue": run.queue,
        "Shard": run.shard,
        "Tag": run.tag,
        "Parent": run.parent,
        "Sweep": run.sweep and f"{run.sweep}, row {run.row}",
        "Schedule": run.schedule and f"{run.schedule}, for {run.scheduled_time}",
        "Retry of": run.retry_of,
        "Retried as": run.retried_by,
        "Reuses": run.memo_of and f"the result of run {run.memo_of}",
        "Submitter": run.submitted_by,
        **_code_of(run.code),
        **_progress_of(run),
        "Result": run.result_uri,
        "Error": as_shown(run.error.cause) if run.error else None,
        "Details": as_shown(run.error.details or "") if run.error else None,
        "History": "\n".join(f"{local_time(entry.at)}  {entry.message}" for entry in run.history),
    }
    return say_fields(fields, label_width=11)


def _code_of(code: WhatRan) -> dict[str, str | None]:
    commit = code.commit and f"git commit {code.commit[:12]}" + " with uncommitted changes" * bool(code.dirty)
    return {
        "Function": code.function,
        "Code": ", ".join(filter(None, (code.sha256 and f"sha256:{code.sha256}", commit))),
        "Requires": ", ".join(code.requirements),
        "Image": " ".join(filter(None, (code.image, code.image_digest))),
    }


def _progress_of(run: RunInfo) -> dict[str, str | None]:
    values = dict(run.reported)
    share = values.pop("progress") if isinstance(values.get("progress"), int | float) else None
    used = (
        run.cpu_seconds is not None and f"{run.cpu_seconds:,.2f} s of CPU",
        run.peak_memory_bytes and f"at most {in_units(run.peak_memory_bytes)} of memory",
    )
    return {
        "Progress": None if share is None else f"{share:.0%}" if 0 <= share <= 1 else str(share),
        "Reported": "\n".join(f"{name} = {value}" for name, value in values.items()),
        "Used": ", ".join(each for each in used if isinstance(each, str)),
    }


@commands.command()
def stack(run_id: RunId, url: Url = None, token: Token = None) -> None:
    """Show where each thread of a Python function is, without disturbing it."""
    say(Connection(url, token).run(plans.stack(run_id)))


@commands.command("list")
@with_filters
def list_runs(
    filters: Filters,
    limit: Annotated[int, typer.Option(min=1, help="The most runs to show.")] = 50,
    url: Url = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    server = Connection(url, token)
    query = filters.as_query(server)
    documents: list[msgspec.Raw] = []
    page = _Page([], next_cursor="")
    while page.next_cursor is not None and len(documents) < limit:
        asked = query | {"cursor": page.next_cursor, "limit": min(PAGE_SIZE, limit - len(documents))}
        answer = server.call(
            "GET", plans.RUNS, params={name: value for name, value in asked.items() if value}
        )
        page = msgspec.json.decode(answer, type=_Page)
        documents += page.items
    if as_json:
        say_json(msgspec.json.encode(documents))
    elif documents:
        rows = [
            (
                run.id,
                f"{run.algorithm} ({run.function})" if run.function else run.algorithm,
                run.status,
                run.stage,
                run.shard or "-",
                local_time(run.received_at),
                run.tag or "",
            )
            for run in map(read_run, documents)
        ]
        say_table([("ID", "ALGORITHM", "STATUS", "STAGE", "SHARD", "RECEIVED", "TAG"), *rows])
    else:
        note("No runs.")
    if page.next_cursor:
        note("There are older runs too: raise --limit to see them.")


@commands.command()
def logs(
    run_id: RunId,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Print the run's output as it comes, until the run ends.")
    ] = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Print what a run has written, as a terminal would leave it."""
    server = Connection(url, token)
    if not follow:
        chunks = server.download(Call("GET", f"{run_path(run_id)}/logs"))
        say_log(codecs.iterdecode(chunks, "utf-8", errors="replace"), is_live=False)
        return
    run = server.run(plans.info(run_id))
    if run.stage is Stage.BUFFERED:
        note(f"It has not started. {run.reason}")
    server.patience = OUTAGE_SECONDS
    say_log(server.events(plans.logs_call(run.id)), is_live=True)


# Otherwise -5 would be taken for an option.
@commands.command(context_settings={"ignore_unknown_options": True})
def priority(
    run_id: RunId,
    value: Annotated[
        int, typer.Argument(metavar="PRIORITY", help="The new priority. Within a queue, higher starts first.")
    ],
    url: Url = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Change the priority of a run that waits in its queue."""
    document = Connection(url, token).call("POST", f"{run_path(run_id)}/priority", json={"priority": value})
    return say_json(document) if as_json else say(f"{run_id} has priority {value}.")


@commands.command()
def requeue(
    run_id: RunId,
    reason: Annotated[str | None, typer.Option(help="A reason, which is kept in the run's history.")] = None,
    url: Url = None,
    token: Token = None,
    as_json: AsJson = False,
) -> None:
    """Stop a run with SIGTERM and its grace, and put it back in its queue. That costs no retry."""
    document = Connection(url, token).call("POST", f"{run_path(run_id)}/requeue", json={"reason": reason})
    return say_json(document) if as_json else say(f"{read_run(document).id} is stopping, and will run again.")
