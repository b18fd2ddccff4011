"""The sequence of calls that each of the client's methods makes to the server."""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

import httpx2
import msgspec

from nexus.client.errors import Refused
from nexus.client.models import FileInfo, Handled, PoolInfo, ReportPage, RowIds, RunInfo, SweepInfo
from nexus.client.transport import BaseTransport, Call, Plan
from nexus.errors import NexusError
from nexus.runner.data.files import File
from nexus.runs.accounting.changes import Change
from nexus.runs.accounting.usage import UsageReport
from nexus.runs.files import FileKind
from nexus.runs.ids import FULL_LENGTH

T = TypeVar("T")

USAGE = "/api/v1/usage"
RUNS = "/api/v1/runs"
SWEEPS = "/api/v1/sweeps"
MAX_RUNS = 10_000
WAIT_SECONDS = 50  # This stays within a proxy's usual timeout of a minute.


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


def sweep_info(name: str) -> Plan[SweepInfo]:
    """Read a sweep. `name` is a sweep's id, or `last`."""
    return read((yield Call("GET", path_of(SWEEPS, name))), SweepInfo)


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


def requeue(run_id: str, reason: str | None) -> Plan[RunInfo]:
    return read(
        (yield Call("POST", f"{path_of(RUNS, run_id)}/requeue", body=encode({"reason": reason}))), RunInfo
    )


def retry(run_id: str) -> Plan[str]:
    return read((yield Call("POST", f"{path_of(RUNS, run_id)}/retry")), dict[str, str])["id"]


def handle_all(action: str, selection: dict[str, Any], **fields: object) -> Plan[Handled]:
    """Apply an action such as `cancel` to every selected run, page by page."""
    total, cursor = Handled(), None
    while True:
        body = encode({"runs": selection | {"cursor": cursor}, **fields})
        page = read((yield Call("POST", f"{RUNS}/{action}", body=body)), Handled)
        total.done |= page.done
        total.refused |= page.refused
        if not (cursor := page.next_cursor):
            return total


def handle_all_or_raise(action: str, selection: dict[str, Any]) -> Plan[None]:
    """Apply the action to the selection, and raise `Refused` if any of the runs is refused."""
    for reason in (yield from handle_all(action, selection)).refused.values():
        raise Refused(reason)


def handle_sweep(action: str, sweep_id: str, **fields: object) -> Plan[dict[str, str]]:
    """Apply the action to a sweep, and raise `Refused` only if every run is refused."""
    handled = yield from handle_all(action, {"sweep": sweep_id}, **fields)
    if handled.refused and not handled.done:
        raise Refused(next(iter(handled.refused.values())))
    return handled.done


def rows_of_sweep(sweep_id: str) -> Plan[RunIds]:
    """Return the latest run of each row."""
    ids, cursor = RunIds(), None
    while True:
        page = read((yield Call("GET", f"{path_of(SWEEPS, sweep_id)}/rows", {"cursor": cursor})), RowIds)
        ids.extend(page.ids)
        if not (cursor := page.next_cursor):
            return ids


def open_sweep(name: str) -> Plan[tuple[str, RunIds]]:
    sweep = yield from sweep_info(name)
    return sweep.id, (yield from rows_of_sweep(sweep.id))


def files(run_id: str) -> Plan[list[FileInfo]]:
    return read((yield Call("GET", f"{path_of(RUNS, run_id)}/files")), dict[str, list[FileInfo]])["items"]


def outputs(transport: BaseTransport, run_id: str) -> Plan[dict[str, File]]:
    found = [each for each in (yield from files(run_id)) if each.kind is FileKind.OUTPUT]
    return {each.name: transport.stored_file(run_id, each.sha256, each.name) for each in found}


def stack(run_id: str) -> Plan[str]:
    return read((yield Call("POST", f"{path_of(RUNS, run_id)}/stack")), dict[str, str])["stack"]


class Reports:
    """Reads a run's reports, page by page, until `is_over`."""

    def __init__(self, run_id: str, follow: bool) -> None:
        self.is_over = False
        self._path = f"{path_of(RUNS, run_id)}/reports"
        self._follow = follow
        self._last = 0

    def next_page(self) -> Plan[list[dict[str, Any]]]:
        query = {"after": self._last, "wait": WAIT_SECONDS * self._follow}
        page = read((yield Call("GET", self._path, query)), ReportPage)
        self.is_over = not page.items and (page.finished or not self._follow)
        self._last = page.items[-1].number if page.items else self._last
        return [with_constants(each.values) for each in page.items]


def with_constants(values: dict[str, Any]) -> dict[str, Any]:
    """Turn the words for NaN and the infinities, which JSON lacks, back into numbers."""
    return {
        name: float(each) if each in ("NaN", "Infinity", "-Infinity") else each
        for name, each in values.items()
    }


def logs_call(run_id: str) -> Call:
    return Call("GET", f"{path_of(RUNS, run_id)}/logs", {"follow": True})


def deadline_in(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def seconds_until(deadline: float) -> float:
    return round(max(0, min(WAIT_SECONDS, deadline - time.monotonic())), 3)


def usage(start: datetime | None, end: datetime | None, by: str | Sequence[str]) -> Plan[UsageReport]:
    query = period(start, end) | {"by": by if isinstance(by, str) else ",".join(by)}
    response = yield Call("GET", USAGE, query)
    return read(response, UsageReport)


def changes(query: Mapping[str, Any], limit: int) -> Plan[list[Change]]:
    found: list[Change] = []
    cursor = None
    while len(found) < limit:
        response = yield Call(
            "GET", "/api/v1/changes", {**query, "limit": min(limit - len(found), 1000), "cursor": cursor}
        )
        page = read(response, _Changes)
        found += page.items
        if not (cursor := page.next_cursor):
            break
    return found


def period(start: datetime | None, end: datetime | None) -> dict[str, str]:
    """Return a period as a query. A time without a zone is local, as everywhere in Python."""
    return {
        name: moment.astimezone().isoformat() for name, moment in (("from", start), ("to", end)) if moment
    }


class _Changes(msgspec.Struct, rename="camel"):
    items: list[Change]
    next_cursor: str | None
