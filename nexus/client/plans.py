"""The sequence of calls that each of the client's methods makes to the server."""

import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from tempfile import SpooledTemporaryFile
from typing import Any, TypeVar

import httpx2
import msgspec
from msgspec import Raw

from nexus.client.errors import Refused
from nexus.client.keys import digest_of, is_in_run, key_for
from nexus.client.models import Handled, PoolInfo, RunInfo, RunOptions, RunPage, SweepInfo
from nexus.client.transport import Call, Plan
from nexus.client.values import plain, rows_of
from nexus.errors import NexusError
from nexus.runner import results
from nexus.runs.ids import FULL_LENGTH

T = TypeVar("T")

RUNS = "/api/v1/runs"
SWEEPS = "/api/v1/sweeps"
MAX_RUNS = 10_000
BATCH_BYTES = 16 << 20
WAIT_SECONDS = 50  # This stays within a proxy's usual timeout of a minute.
SPOOL_BYTES = 8 << 20  # The rows of a larger `map` wait in a temporary file until they are sent.


class RunIds(Sequence[str]):
    """A sweep's ids, at 36 bytes each. As strings in a list they would take nearly three times that."""

    def __init__(self, ids: Iterable[str] = ()) -> None:
        self._packed = bytearray()
        self.extend(ids)

    def extend(self, ids: Iterable[str]) -> None:
        self._packed += "".join(ids).encode()

    def __len__(self) -> int:
        return len(self._packed) // FULL_LENGTH

    def __getitem__(self, index: Any) -> Any:
        start = range(0, len(self._packed), FULL_LENGTH)[index]
        return self._packed[start : start + FULL_LENGTH].decode()

    def __iter__(self) -> Iterator[str]:
        packed = self._packed
        return (packed[start : start + FULL_LENGTH].decode() for start in range(0, len(packed), FULL_LENGTH))


def path_of(collection: str, name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        kind, command = ("run", "list") if collection == RUNS else ("sweep", "sweeps")
        raise NexusError(f"{name!r} is not a {kind}'s id. `nexus {command}` shows the ids.")
    return f"{collection}/{name}"


def encode(value: object) -> bytes:
    """Encode a value as JSON. A caller's own values must have been through `plain` first."""
    return msgspec.json.encode(value)


def read(response: httpx2.Response, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content, type=kind)
    except msgspec.DecodeError as error:
        raise NexusError(
            f"{response.url.host} is not a Nexus server, or not of this version: {error}"
        ) from None


def value_of(response: httpx2.Response) -> Any:
    return results.value_of(response.content, response.headers.get("content-type", ""))


def request_fields(algorithm: str, options: RunOptions) -> dict[str, Any]:
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"There is no option {min(unknown)!r}. Parameters go in a dictionary.")
    fields: dict[str, Any] = {"algorithm": algorithm, "parent": os.environ.get("NEXUS_RUN_ID"), **options}
    if after := fields.get("after"):
        listed = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
        fields["after"] = [getattr(each, "id", each) for each in listed]
    fields["parent"] = getattr(fields["parent"], "id", fields["parent"])
    if moment := fields.pop("not_before", None):
        # The `astimezone` of a pandas Timestamp does not take a time without a zone for a local one.
        fields["notBefore"] = datetime.combine(moment.date(), moment.timetz()).astimezone()
        fields["notBeforeVaries"] = is_in_run() or None
    fields["customConfiguration"] = fields.pop("custom_configuration", None)
    return {name: plain(value, name) for name, value in fields.items() if value is not None}


def submit(algorithm: str, parameters: object, options: RunOptions, key: str | None) -> Plan[str]:
    request = request_fields(algorithm, options) | {
        "parameters": plain({} if parameters is None else parameters, "parameters")
    }
    headers = {"Idempotency-Key": key or key_for(digest_of(request))}
    return read((yield Call("POST", RUNS, body=encode(request), headers=headers)), dict[str, str])["id"]


def submit_many(
    algorithm: str,
    inputs: Iterable[object],
    options: RunOptions,
    name: str | None,
    max_parallel: int | None,
    key: str | None,
) -> Plan[tuple[str, RunIds]]:
    """Submit a sweep.

    The key gives the same sweep even when that has finished, since a retried parent asks for it again then.
    """
    fields, count, faults, ids = request_fields(algorithm, options), 0, dict[int, str](), RunIds()
    with SpooledTemporaryFile(SPOOL_BYTES) as spool:
        for count, row in enumerate(rows_of(inputs), start=1):
            try:
                spool.write(encode(plain(row, "parameters")).replace(b"\n", b" ") + b"\n")
            except Refused as refusal:
                faults[count - 1] = str(refusal)
        _refuse_for(faults)

        def rows() -> Iterator[bytes]:
            spool.seek(0)
            return (line[:-1] for line in spool)

        yield from check_rows(fields, rows())
        digest = digest_of(fields, rows())
        wanted = {"name": name, "rows": count, "maxParallel": max_parallel, "requestDigest": digest}
        sweep = yield from start_sweep(
            algorithm, str(uuid.uuid4()), resumeKey=key or key_for(digest), **plain(wanted, "options")
        )
        yield from add_rows(sweep.id, fields, rows(), ids.extend)
    return sweep.id, ids


def check_rows(fields: dict[str, Any], rows: Iterable[bytes]) -> Plan[None]:
    """Have the server check all rows before any is stored, since they may take several batches."""
    faults: dict[int, str] = {}
    for start, runs in _batches(fields, rows):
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


def start_sweep(algorithm: str, sweep_id: str, **fields: object) -> Plan[SweepInfo]:
    body = encode({"id": sweep_id, "algorithm": algorithm, **fields})
    return read((yield Call("POST", SWEEPS, body=body)), SweepInfo)


def sweep_info(name: str) -> Plan[SweepInfo]:
    """Read a sweep. `name` is a sweep's id, or `last`."""
    return read((yield Call("GET", path_of(SWEEPS, name))), SweepInfo)


def add_rows(
    sweep_id: str, fields: dict[str, Any], rows: Iterable[bytes], on_stored: Callable[[list[str]], object]
) -> Plan[None]:
    """Add rows to a sweep.

    This needs no idempotency key, because a row that the sweep already has keeps its run.
    """
    for start, runs in _batches(fields, rows):
        body = encode({"runs": runs, "sweep": sweep_id, "firstRow": start + 1})
        on_stored(read((yield Call("POST", f"{RUNS}/batch", body=body)), dict[str, list[str]])["ids"])


def info(run_id: str, wait: float = 0) -> Plan[RunInfo]:
    return read((yield Call("GET", path_of(RUNS, run_id), {"wait": wait or None})), RunInfo)


def wait(run_id: str, deadline: float) -> Plan[RunInfo]:
    while not (found := (yield from info(run_id, seconds_until(deadline)))).finished:
        if time.monotonic() >= deadline:
            raise TimeoutError(f"Run {run_id} has not finished, and goes on. {found.reason}")
    return found


def pools() -> Plan[list[PoolInfo]]:
    return read((yield Call("GET", "/api/v1/runners")), dict[str, list[PoolInfo]])["items"]


def cancel(run_id: str, reason: str | None) -> Plan[RunInfo]:
    return read(
        (yield Call("POST", f"{path_of(RUNS, run_id)}/cancel", body=encode({"reason": reason}))), RunInfo
    )


def retry(run_id: str) -> Plan[str]:
    return read((yield Call("POST", f"{path_of(RUNS, run_id)}/retry")), dict[str, str])["id"]


def handle_all(action: str, selection: dict[str, Any], **fields: object) -> Plan[Handled]:
    total, cursor = Handled(), None
    while True:
        body = encode({"runs": selection | {"cursor": cursor}, **fields})
        page = read((yield Call("POST", f"{RUNS}/{action}", body=body)), Handled)
        total.done |= page.done
        total.refused |= page.refused
        if not (cursor := page.next_cursor):
            return total


def handle_whole(action: str, selection: dict[str, Any]) -> Plan[None]:
    """Apply the action to the selection, and raise `Refused` if any of the runs is refused."""
    for reason in (yield from handle_all(action, selection)).refused.values():
        raise Refused(reason)


def handle_sweep(action: str, sweep_id: str, **fields: object) -> Plan[dict[str, str]]:
    handled = yield from handle_all(action, {"sweep": sweep_id}, **fields)
    if handled.refused and not handled.done:
        raise Refused(next(iter(handled.refused.values())))
    return handled.done


def retry_sweep(sweep_id: str) -> Plan[tuple[list[str], list[str]]]:
    """Retry a sweep, and return the new runs and the latest run of each row.

    Other callers may have retried some rows.
    """
    successors = yield from handle_sweep("retry", sweep_id)
    latest: list[RunInfo] = []
    query: dict[str, Any] = {"sweep": sweep_id, "latest": True, "limit": 1000}
    while True:
        page = read((yield Call("GET", RUNS, query)), RunPage)
        latest += page.items
        if not page.next_cursor:
            return list(successors.values()), [run.id for run in sorted(latest, key=lambda run: run.row or 0)]
        query["cursor"] = page.next_cursor


def logs_call(run_id: str) -> Call:
    return Call("GET", f"{path_of(RUNS, run_id)}/logs", {"follow": True})


def deadline_in(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def seconds_until(deadline: float) -> float:
    return round(max(0, min(WAIT_SECONDS, deadline - time.monotonic())), 3)


def _batches(fields: dict[str, Any], rows: Iterable[bytes]) -> Iterator[tuple[int, Sequence[Raw]]]:
    """Split the rows into batches, and yield each with the index of its first row."""
    start, size, runs = 0, 0, list[Raw]()
    most = min(MAX_RUNS, 10 * MAX_RUNS // max(1, len(fields.get("after") or ())))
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
