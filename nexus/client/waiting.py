"""Waiting for runs and reading their results, in batches. The blocking and the asyncio client share this."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from nexus.client import plans
from nexus.client.errors import Refused, RunFailed
from nexus.client.frames import data_frame, require_pandas
from nexus.client.models import Outcome, RunInfo
from nexus.client.plans import MAX_RUNS, RUNS, RunIds, encode, read
from nexus.client.transport import BaseTransport, Call, Plan
from nexus.runner.data import files, results
from nexus.runs.stages import Stage

T = TypeVar("T")
R = TypeVar("R", bound="RunHandle")

# Asking about many runs is costly, so the client lets several finish between calls.
GATHER_FROM = 100
GATHER_SECONDS_PER_RUN = 5e-5
MAX_GATHER_SECONDS = 0.2
# Runs mostly end in their order, so the client asks about the first few, and only this often about all.
ASK_ALL_SECONDS = 1
MIN_ASKED = 1000
INFO_PAGE = 1000


class Watch(Generic[T]):
    """Finds the runs that have ended, and gives back the item that came with the id of each.

    It asks about at most `MAX_RUNS` unfinished runs at a time.
    """

    def __init__(self, items: Iterable[tuple[str, T]], timeout: float | None) -> None:
        self._items = iter(items)
        self._deadline = plans.deadline_in(timeout)
        self._pending: dict[str, T] = {}
        self._count = MIN_ASKED
        self._asked_all_at = time.monotonic()
        self._is_behind = True

    def __bool__(self) -> bool:
        self._pending.update(islice(self._items, MAX_RUNS - len(self._pending)))
        return bool(self._pending)

    def next_ended(self) -> Plan[list[tuple[T, Outcome]]]:
        pending = self._pending
        if len(pending) >= GATHER_FROM and not self._is_behind:
            yield min(MAX_GATHER_SECONDS, len(pending) * GATHER_SECONDS_PER_RUN)
        while True:
            is_all = self._count >= len(pending) or time.monotonic() > self._asked_all_at + ASK_ALL_SECONDS
            asked = list(islice(pending, None if is_all else self._count))
            found = yield from outcomes_within(asked, plans.seconds_until(self._deadline) if is_all else 0)
            self._asked_all_at = time.monotonic() if is_all else self._asked_all_at
            self._is_behind = len(found) == len(asked)
            self._count = max(MIN_ASKED, 2 * len(found)) if found else MAX_RUNS
            if found:
                return [(pending.pop(_name_among(pending, each.id)), each) for each in found]
            if is_all and time.monotonic() >= self._deadline:
                raise TimeoutError("Some of the runs have not finished, and go on.")


class _Page:
    """Runs that were seen to end together. Whoever needs the details of one will need the others' too."""

    def __init__(self, run_ids: list[str]) -> None:
        self._unread = run_ids
        self._infos: dict[str, RunInfo] = {}

    def info(self, run_id: str) -> Plan[RunInfo | None]:
        run_ids, self._unread = self._unread, []
        if run_ids:
            with suppress(Refused):  # One of the others may have been deleted since.
                reply = yield Call("POST", f"{RUNS}/finished", body=encode({"ids": run_ids}))
                self._infos = {each.id: each for each in read(reply, list[RunInfo])}
        return self._infos.get(run_id)


class RunHandle:
    """What a client remembers of a run. Two handles are equal if they have the same id."""

    _transport: BaseTransport

    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self._ended: RunInfo | None = None
        self._outcome: Outcome | None = None
        self._page: _Page | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def _wait(self, timeout: float | None) -> Plan[RunInfo]:
        if self._page and self._outcome and not self._ended:
            self._ended = yield from self._page.info(self._outcome.id)
        self._ended = self._ended or (yield from plans.wait(self.id, plans.deadline_in(timeout)))
        return self._ended

    def _result(self, timeout: float | None) -> Plan[Any]:
        plans.path_of(RUNS, self.id)  # This refuses a name that is no id.
        deadline = plans.deadline_in(timeout)
        while not self._outcome:
            self._outcome = next(
                iter((yield from outcomes_within([self.id], plans.seconds_until(deadline)))), None
            )
            if not self._outcome and time.monotonic() >= deadline:
                yield from self._wait(0)  # This raises a `TimeoutError` that says what the run waits for.
        if self._outcome.stage is not Stage.COMPLETED:
            raise RunFailed((yield from self._wait(None)))
        return (yield from value_of(self._transport, self._outcome))


class SweepHandle(Generic[R]):
    """A sweep keeps only its runs' ids, and makes a handle for a run when one is asked for."""

    _transport: BaseTransport

    def __init__(self, sweep_id: str, run_ids: RunIds) -> None:
        self.id = sweep_id
        self._ids = run_ids
        self._runs: list[R] | None = None

    def _handle(self, run_id: str) -> R:
        raise NotImplementedError

    @property
    def runs(self) -> list[R]:
        if self._runs is None:
            self._runs = list(self)
        return self._runs

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} of {len(self)} runs>"

    def __iter__(self) -> Iterator[R]:
        return map(self._handle, self._ids) if self._runs is None else iter(self._runs)

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> R:
        return (
            self._handle(self._ids[index])
            if self._runs is None and isinstance(index, int)
            else self.runs[index]
        )

    def _results(self, timeout: float | None, return_exceptions: bool) -> Plan[list[Any]]:
        values: list[Any] = [None] * len(self)
        watch = Watch(zip(self._ids, range(len(self)), strict=True), timeout)
        while watch:
            failed = []
            for index, outcome in (yield from watch.next_ended()):
                if outcome.stage is Stage.COMPLETED:
                    values[index] = yield from value_of(self._transport, outcome)
                elif return_exceptions:
                    failed.append((index, outcome.id))
                else:
                    raise RunFailed((yield from plans.info(outcome.id)))
            for start in range(0, len(failed), INFO_PAGE):
                page = _Page([run_id for _, run_id in failed[start : start + INFO_PAGE]])
                for index, run_id in failed[start : start + INFO_PAGE]:
                    values[index] = RunFailed(
                        (yield from page.info(run_id)) or (yield from plans.info(run_id))
                    )
        return values

    def _to_pandas(self, timeout: float | None) -> Plan[Any]:
        require_pandas()
        yield from self._reread()
        values = dict(zip(self._ids, (yield from self._results(timeout, True)), strict=True))
        export = yield Call("GET", "/api/v1/results", {"sweep": self.id})
        return data_frame(export.content.splitlines(), values, self._transport.stored_file)

    def _retry(self) -> Plan[list[R]]:
        successors = yield from plans.handle_sweep("retry", self.id)
        yield from self._reread()
        return list(map(self._handle, successors.values()))

    def _reread(self) -> Plan[None]:
        """Read the rows' ids again, because other callers may have retried some rows."""
        self._ids, self._runs = (yield from plans.rows_of_sweep(self.id)), None


def watch_of(runs: Iterable[R], timeout: float | None) -> Watch[R]:
    pairs = ((run.id, run) for run in runs)
    return Watch(pairs if isinstance(runs, SweepHandle) else dict(pairs).items(), timeout)


def next_ended(watch: Watch[R]) -> Plan[list[R]]:
    ended = yield from watch.next_ended()
    for start in range(0, len(ended), INFO_PAGE):
        page = _Page([outcome.id for _, outcome in ended[start : start + INFO_PAGE]])
        for run, outcome in ended[start : start + INFO_PAGE]:
            run._outcome, run._page = outcome, page
    return [run for run, _ in ended]


def outcomes_within(run_ids: Sequence[str], seconds: float) -> Plan[list[Outcome]]:
    body = encode({"ids": run_ids, "wait": seconds})
    return read((yield Call("POST", f"{RUNS}/outcomes", body=body)), list[Outcome])


def value_of(transport: BaseTransport, outcome: Outcome) -> Plan[Any]:
    make_file = partial(transport.stored_file, outcome.id)
    if outcome.result is None:
        if not outcome.result_stored:
            return outcome.result_uri
        response = yield Call("GET", f"{RUNS}/{outcome.id}/result")
        return results.value_of(response.content, response.headers.get("content-type", ""), make_file)
    if outcome.content_type == results.JSON_TYPE:
        try:
            return files.loads(outcome.result, make_file)
        except (ValueError, RecursionError):
            pass
    return results.value_of(outcome.result.encode(), outcome.content_type, make_file)


def _name_among(names: Collection[str], run_id: str) -> str:
    """Return the name that the caller used for the run, which may be only the start of its id."""
    return run_id if run_id in names else next(filter(run_id.startswith, names))
