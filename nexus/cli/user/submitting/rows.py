"""Checks and submits the rows of `--each FILE` as a sweep, or resumes the sweep that has them."""

import uuid
from http import HTTPStatus
from itertools import islice
from typing import Any

from nexus.cli.connection import Connection
from nexus.cli.output import note
from nexus.cli.user.submitting.row_file import RowFile
from nexus.cli.user.sweep_output import tally
from nexus.client import Refused, plans, submitting
from nexus.client.keys import is_in_run, key_for
from nexus.client.models import SweepInfo
from nexus.errors import InvalidRequest
from nexus.tables.lines import MAX_FAULTS_SHOWN

# These fields may differ in a command that resumes a sweep. A delay gives another time at each call.
_NOT_IDENTIFYING = ("priority", "notBefore", "notBeforeVaries")


def check_rows(server: Connection, fields: dict[str, Any], rows: RowFile) -> None:
    try:
        server.run(submitting.check_rows(fields, rows))
    except Refused as refusal:
        if not refusal.errors:
            raise
        causes = set(refusal.errors.values())
        if len(causes) == 1 and len(refusal.errors) >= min(rows.count, plans.MAX_RUNS) > 1:
            raise InvalidRequest(f"Every row is refused. {causes.pop()}") from None
        lines = (
            f"{rows.name}, line {line}: {refusal.errors[index]}"
            for index, (line, _) in enumerate(rows.numbered())
            if index in refusal.errors
        )
        shown = "\n".join(islice(lines, MAX_FAULTS_SHOWN))
        raise InvalidRequest(
            f"Nothing was submitted. Rows refused: {len(refusal.errors):,}.\n{shown}"
        ) from None


def submit_rows(
    server: Connection,
    fields: dict[str, Any],
    rows: RowFile,
    max_parallel: int | None,
    *,
    afresh: bool,
    despite_changes: bool,
) -> SweepInfo:
    digest, own_id = rows.digest.copy(), str(uuid.uuid4())
    identity = {name: value for name, value in fields.items() if name not in (*_NOT_IDENTIFYING, "notify")}
    if code := identity.get("code"):  # After an edit it is the same sweep, whose code has changed.
        identity |= {"code": code["function"], "requirements": None}
    digest.update(plans.encode(identity))
    wanted = {"name": rows.name[:253], "rows": rows.count, "maxParallel": max_parallel, "new": afresh}
    if is_in_run():  # If the algorithm is started again, it gets the sweep that it has, finished or not.
        wanted["resumeKey"] = key_for(digest.hexdigest())
    else:
        wanted |= {
            "resumeKey": digest.hexdigest(),
            "resume": "unfinished" if despite_changes else "unchanged",
        }
    try:
        sweep = server.run(submitting.start_sweep(fields, own_id, **wanted))
    except Refused as refusal:
        if refusal.status != HTTPStatus.CONFLICT:
            raise
        raise InvalidRequest(
            f"{refusal} Add --resume to go on with it: the rows that it has keep the old version, "
            "even if they have yet to run. Or add --new to run all rows in a new sweep."
            + " Every file in the folder counts as code, unless .nexusignore lists it."
            * ("code" in fields)
        ) from None
    if sweep.id != own_id:
        note(f"Resuming sweep {sweep.id}: {tally(sweep)}. To run it afresh, add --new.")
        if fields.keys() & _NOT_IDENTIFYING:
            note("The rows that it has keep the --priority and --not-before that they were given.")
    if sweep.submitted < rows.count:
        server.run(submitting.add_rows(sweep.id, fields, rows, lambda _: None))
        note(f"Sweep {sweep.id} has {rows.count:,} rows: {server.url.rstrip('/')}/#/sweeps/{sweep.id}")
    return sweep
