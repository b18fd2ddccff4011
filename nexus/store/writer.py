"""Group commit: the writes that reach a process during one commit share the next one.

There is no writer thread. The first caller commits for itself and for all who wait, and then hands that job
to the next caller in line. So a lone write never waits for a batch to fill.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from nexus.errors import Unavailable
from nexus.store.database import Database, Transaction, in_chunks
from nexus.store.effects import Effects
from nexus.store.schema import runs

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_LOCK_UNLESS_LOCKED = (
    sa.select(runs.c.id)
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
    .with_for_update(key_share=True, skip_locked=True)
)


@dataclass(frozen=True, eq=False)
class Operation(Generic[Item, Answer]):
    """A transition as the writer sees it. `apply` gets the items of all callers, and answers each."""

    apply: Callable[[Transaction, Sequence[Item]], Sequence[Answer]]
    runs_changed_by: Callable[[Item], Collection[str]] = lambda _: ()
    # If no item of a batch needs a transaction, each statement commits by itself, which is faster.
    needs_transaction: Callable[[Item], bool] = lambda _: True


@dataclass(eq=False, slots=True)
class _Write:
    operation: Operation[Any, Any]
    item: Any
    answer: Any
    is_postponed: bool = False


@dataclass(eq=False)
class _Caller:
    writes: list[_Write]
    is_served: bool = False
    wake_up: threading.Event = field(default_factory=threading.Event)


class Writer:
    def __init__(self, database: Database, announce: Callable[[Effects], None]) -> None:
        self._database = database
        self._announce = announce
        self._lock = threading.Lock()
        self._line: list[_Caller] = []  # The first is the one who commits.

    def write(self, operation: Operation[Item, Answer], item: Item) -> Answer:
        (answer,) = self.write_each(operation, [item])
        if isinstance(answer, Exception):
            raise answer
        return answer

    def write_each(
        self, operation: Operation[Item, Answer], items: Sequence[Item]
    ) -> list[Answer | Exception]:
        """Block until the items are committed. An item that could not be written has its error as answer."""
        interrupted = Unavailable("The write was interrupted.")
        caller = _Caller([_Write(operation, item, interrupted) for item in items])
        with self._lock:
            self._line.append(caller)
            is_first = len(self._line) == 1
        if not is_first:
            caller.wake_up.wait()
        if not caller.is_served:
            self._serve_line()
        if postponed := [write for write in caller.writes if write.is_postponed]:
            self._commit(postponed, may_wait=True)
        return [write.answer for write in caller.writes]

    def _serve_line(self) -> None:
        served, outage = list(self._line), None
        try:
            outage = self._commit([write for caller in served for write in caller.writes], may_wait=False)
        finally:
            with self._lock:
                if outage:  # Those who came meanwhile would only wait out the same outage again.
                    for write in (write for caller in self._line[len(served) :] for write in caller.writes):
                        write.answer = outage
                    served = list(self._line)
                del self._line[: len(served)]
                for caller in served:
                    caller.is_served = True
                for caller in (*served, *self._line[:1]):
                    caller.wake_up.set()

    def _commit(self, writes: Sequence[_Write], *, may_wait: bool) -> Unavailable | None:
        """One bad row fails its whole transaction, so the batch is then halved until that row is alone."""
        needs_transaction = any(write.operation.needs_transaction(write.item) for write in writes)
        commit = self._database.write if needs_transaction else self._database.write_each
        try:
            answers = commit(self._apply, writes, may_wait)
        except Exception as error:
            if (middle := len(writes) // 2) and not isinstance(error, Unavailable):
                outage = self._commit(writes[:middle], may_wait=may_wait)
                return self._commit(writes[middle:], may_wait=may_wait) or outage
            for write in writes:
                write.answer = error
            return error if isinstance(error, Unavailable) else None
        for write in writes:
            write.is_postponed = write not in answers
            write.answer = answers.get(write, write.answer)
        return None

    def _apply(self, tx: Transaction, writes: Sequence[_Write], may_wait: bool) -> dict[_Write, Any]:
        tx.after_commit.append(lambda: self._announce(tx.effects))
        runs_of = {write: write.operation.runs_changed_by(write.item) for write in writes}
        answers = _apply_together(tx, [write for write in writes if not runs_of[write]])
        changes = [write for write in writes if runs_of[write]]
        if changes and tx.is_postgresql and not may_wait:
            # A process that has stalled can hold a run's lock for seconds. The write that needs this run is
            # left to its own caller, so that the others in the batch do not wait for it.
            wanted = list({run_id for write in changes for run_id in runs_of[write]})
            locked = {
                row.id
                for chunk in in_chunks(wanted)
                for row in tx.execute(_LOCK_UNLESS_LOCKED, {"ids": chunk})
            }
            changes = [write for write in changes if locked.issuperset(runs_of[write])]
        return answers | _apply_together(tx, changes)


def _apply_together(tx: Transaction, writes: Sequence[_Write]) -> dict[_Write, Any]:
    by_operation: dict[Operation[Any, Any], list[_Write]] = defaultdict(list)
    for write in writes:
        by_operation[write.operation].append(write)
    answers: dict[_Write, Any] = {}
    for operation, alike in by_operation.items():
        answers.update(zip(alike, operation.apply(tx, [write.item for write in alike]), strict=True))
    return answers
