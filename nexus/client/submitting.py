"""The calls that submit runs and sweeps, with their files and their code."""

import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

from msgspec import Raw

from nexus.client.errors import Refused
from nexus.client.functions.env import Env
from nexus.client.functions.shipment import Shipment, version_in, with_limits
from nexus.client.keys import digest_of, is_in_run, key_for
from nexus.client.models import RunOptions, SweepInfo
from nexus.client.plans import MAX_RUNS, RUNS, SWEEPS, RunIds, encode, read
from nexus.client.transport import Call, Plan
from nexus.client.uploads import Uploads
from nexus.client.values import plain, rows_of
from nexus.client.waiting import SweepHandle
from nexus.runner import identity

BATCH_BYTES = 16 << 20
# Runners start on the first batch while the rest are stored, and on SQLite they wait for each batch's commit.
STORED_AT_ONCE = 2000
SPOOL_BYTES = 8 << 20  # The rows of a larger `map` wait in a temporary file until they are sent.

Algorithm = str | Callable[..., object]  # A template's name, or a function.


def request_fields(algorithm: Algorithm, options: RunOptions) -> dict[str, Any]:
    refuse_unknown_options(options, RunOptions)
    identity.refresh()
    fields: dict[str, Any] = {
        "algorithm": str(algorithm),
        "parent": os.environ.get("NEXUS_RUN_ID"),
        **options,
    }
    if (after := fields.get("after")) is not None and after != "":
        listed = (
            after if isinstance(after, Iterable) and not isinstance(after, str | SweepHandle) else [after]
        )
        fields["after"] = [getattr(each, "id", each) for each in listed]
    fields["parent"] = getattr(fields["parent"], "id", fields["parent"])
    if moment := fields.pop("not_before", None):
        # The `astimezone` of a pandas Timestamp does not take a time without a zone for a local one.
        fields["notBefore"] = datetime.combine(moment.date(), moment.timetz()).astimezone()
        fields["notBeforeVaries"] = is_in_run() or None
    fields["notify"] = notify_field(
        *(fields.pop(name, None) for name in ("notify", "notify_on", "late_after"))
    )
    fields["despiteFailures"] = fields.pop("despite_failures", None)
    fields["customConfiguration"] = fields.pop("custom_configuration", None)
    return {name: plain(value, name) for name, value in fields.items() if value is not None}


def refuse_unknown_options(options: Mapping[str, object], known: type) -> None:
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"There is no option {min(unknown)!r}. Parameters go in a dictionary.")


def plain_parameters(parameters: object, uploads: Uploads) -> Plan[object]:
    """Convert the parameters as a step that blocks, because each file among them is read for its digest."""
    return (
        yield partial(plain, {} if parameters is None else parameters, "parameters", uploads.reference_to)
    )


def notify_field(
    to: str | Iterable[str] | None, events: str | Iterable[str] | None, late_after: float | timedelta | None
) -> dict[str, Any] | None:
    def names(given: str | Iterable[str]) -> list[str]:
        return (given if isinstance(given, str) else ",".join(given)).lower().replace(",", " ").split()

    if to is None:
        if events or late_after:
            raise Refused("Name a destination to notify. `nexus destinations` shows the names.")
        return None
    field: dict[str, Any] = {"to": names(to)}
    if events:
        field["events"] = list(dict.fromkeys([*names(events), *["late"] * bool(late_after)]))
    if late_after is not None:
        seconds = late_after.total_seconds() if isinstance(late_after, timedelta) else late_after
        field["lateAfterSeconds"] = math.ceil(seconds)
    return field


def submit(
    algorithm: Algorithm, parameters: object, options: RunOptions, env: Env | None, key: str | None
) -> Plan[str]:
    fields, uploads = request_fields(algorithm, options), Uploads()
    converted = yield from plain_parameters(parameters, uploads)
    request = (yield from with_code(fields, algorithm, env, uploads)) | {"parameters": converted}
    yield from uploads.send()
    headers = {"Idempotency-Key": key or key_for(digest_of(request))}
    return read((yield Call("POST", RUNS, body=encode(request), headers=headers)), dict[str, str])["id"]


def submit_many(
    algorithm: Algorithm,
    inputs: Iterable[object],
    options: RunOptions,
    env: Env | None,
    name: str | None,
    max_parallel: int | None,
    key: str | None,
) -> Plan[tuple[str, RunIds]]:
    """Submit a sweep.

    The key gives the same sweep even when that has finished, since a retried parent asks for it again then.
    """
    fields, count, faults, ids = request_fields(algorithm, options), 0, dict[int, str](), RunIds()
    uploads = Uploads()
    with SpooledTemporaryFile(SPOOL_BYTES) as spool:
        for count, row in enumerate(rows_of(inputs), start=1):
            try:
                spool.write(
                    encode(plain(row, "parameters", uploads.reference_to)).replace(b"\n", b" ") + b"\n"
                )
            except Refused as refusal:
                faults[count - 1] = str(refusal)
        _refuse_for(faults)
        fields = yield from with_code(fields, algorithm, env, uploads)
        yield from uploads.send()

        def rows() -> Iterator[bytes]:
            spool.seek(0)
            return (line[:-1] for line in spool)

        yield from check_rows(fields, rows())
        digest = digest_of(fields, rows())
        wanted = {
            "name": name or fields.get("code", {}).get("function", "")[:253] or None,
            "rows": count,
            "maxParallel": max_parallel,
            "requestDigest": digest,
        }
        sweep = yield from start_sweep(
            fields, str(uuid.uuid4()), resumeKey=key or key_for(digest), **plain(wanted, "options")
        )
        yield from add_rows(sweep.id, fields, rows(), ids.extend)
    return sweep.id, ids


def check_rows(fields: dict[str, Any], rows: Iterable[bytes]) -> Plan[None]:
    """Have the server check all rows before any is stored, since they may take several batches."""
    faults: dict[int, str] = {}
    for start, runs in batches(fields, rows):
        try:
            yield Call("POST", f"{RUNS}/batch", body=encode({"runs": runs, "checkOnly": True}))
        except Refused as refusal:
            if not refusal.errors:
                raise
            faults |= {start + index: detail for index, detail in refusal.errors.items()}
            if len(faults) >= MAX_RUNS:
                break
    _refuse_for(faults)


def _refuse_for(faults: dict[int, str]) -> None:
    if faults:
        first = min(faults)
        raise Refused(
            f"Nothing was submitted. Refused: {len(faults):,}. At index {first}: {faults[first]}", 400, faults
        )


def start_sweep(of_rows: dict[str, Any], sweep_id: str, **fields: object) -> Plan[SweepInfo]:
    code = {"codeVersion": version} if (version := version_in(of_rows)) else {}
    shared: dict[str, Any] = {name: of_rows[name] for name in ("algorithm", "notify") if name in of_rows}
    body = encode({"id": sweep_id, **shared, **code, **fields})
    return read((yield Call("POST", SWEEPS, body=body)), SweepInfo)


def add_rows(
    sweep_id: str, fields: dict[str, Any], rows: Iterable[bytes], on_stored: Callable[[list[str]], object]
) -> Plan[None]:
    """Add rows to a sweep.

    This needs no idempotency key, because a row that the sweep already has keeps its run.
    """
    # The sweep notifies once for all of its rows, so they do not get `notify`.
    of_rows = {name: value for name, value in fields.items() if name != "notify"}
    for start, runs in batches(of_rows, rows, STORED_AT_ONCE):
        on_stored((yield from store_batch({"runs": runs, "sweep": sweep_id, "firstRow": start + 1})))


def store_batch(body: dict[str, object], key: str | None = None) -> Plan[list[str]]:
    call = Call("POST", f"{RUNS}/batch", body=encode(body), headers={"Idempotency-Key": key} if key else {})
    return read((yield call), dict[str, list[str]])["ids"]


def batches(
    fields: dict[str, Any], rows: Iterable[bytes], most: int = MAX_RUNS
) -> Iterator[tuple[int, Sequence[Raw]]]:
    """Split the rows into batches, and yield each with the index of its first row."""
    start, size, runs = 0, 0, list[Raw]()
    most = min(most, 10 * MAX_RUNS // max(1, len(fields.get("after") or ())))
    before_row = encode(fields)[:-1] + b',"parameters":'
    for row in rows:
        run = Raw(before_row + row + b"}")
        if runs and (len(runs) == most or size + len(run) > BATCH_BYTES):
            yield start, runs
            start, size, runs = start + len(runs), 0, []
        runs.append(run)
        size += len(run)
    if runs:
        yield start, runs


def with_code(
    fields: dict[str, Any], algorithm: Algorithm, env: Env | None, uploads: Uploads
) -> Plan[dict[str, Any]]:
    if isinstance(algorithm, str):
        if env:
            raise TypeError("`env` is for a function. A template's name needs none.")
        return fields
    if not callable(algorithm):
        raise TypeError(f"Give a function or a template's name, and not a {type(algorithm).__name__}.")
    given = env or Env()
    shipped: dict[str, Any] = yield lambda: Shipment(given, uploads).of_function(algorithm)
    return with_limits(fields | shipped, given)
