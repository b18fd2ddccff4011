"""Accepts runs, either one at a time through the buffer or as a batch with a commit of its own."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import structs

from nexus.access.rights import ANYONE, Caller
from nexus.catalog.cache import Catalog
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import BatchRefused, Conflict, Forbidden, InvalidRequest
from nexus.runs.ids import run_ids
from nexus.runs.records import SWEEP_PREFIX, AttemptId, Sweep
from nexus.runtime.context import Context, Controller
from nexus.service.submit.buffer import Buffer, BufferFull, note_accepted
from nexus.service.submit.preparation import Preparer, Submission, may_block, require_right
from nexus.service.submit.queue_publisher import QueuePublisher
from nexus.store.objects import discard
from nexus.store.transitions.accept import Idempotency, NewRun, as_refusal, earlier_submissions, store_all
from nexus.templates.tenancy import Tenant

__all__ = ["Batch", "Intake", "Submission"]


class Batch(msgspec.Struct, frozen=True):
    submissions: Sequence[Submission | InvalidRequest]  # An error stands for an entry that cannot be read.
    sweep: Sweep | None = None
    first_row: int = 1
    check_only: bool = False


class Intake:
    def __init__(self, context: Context, catalog: Catalog, queues: QueuePublisher, buffer: Buffer) -> None:
        self._context = context
        self._catalog = catalog
        self._queues = queues
        self._buffer = buffer
        self._ids = run_ids()
        self._last: tuple[object, Preparer] | None = None

    @property
    def tenants(self) -> Mapping[str, Tenant]:
        return self._queues.tenants

    def preparer(self, caller: Caller, spawner: AttemptId | None) -> Preparer:
        return Preparer(self._context, self._catalog.snapshot, self._queues, caller, spawner)

    async def submit(
        self,
        submission: Submission,
        key: str | None = None,
        spawner: AttemptId | None = None,
        caller: Caller = ANYONE,
    ) -> str:
        """Return the run's id once the run is durable."""
        # Rights are checked before anything is said about the template. The template's own queue is checked
        # once it is known.
        require_right(caller, submission.algorithm, submission.queue or None)
        snapshot, run_id = self._catalog.snapshot, next(self._ids)
        if blocks := bool(spawner) or may_block(submission, snapshot):
            preparer = self.preparer(caller, spawner)
        else:
            preparer = self._lasting_preparer(snapshot, caller)
        key = key and _scoped(key, caller)

        def prepare() -> NewRun:
            return preparer.prepare(
                run_id, submission, Idempotency(key, _digest([submission])) if key else None
            )

        try:
            run = await asyncio.to_thread(prepare) if blocks else prepare()
        except InvalidRequest:
            # A repeat gets its run even if the request could not be made afresh, say with its template gone.
            if key and (
                earlier := await asyncio.to_thread(self._replay, [Idempotency(key, _digest([submission]))])
            ):
                return earlier[0]
            raise
        return await (self._buffer_with_object(run) if run.payload.key else self._buffer.add(run))

    def submit_all(
        self, batch: Batch, key: str | None = None, spawner: AttemptId | None = None, caller: Caller = ANYONE
    ) -> list[str]:
        """Block until all of the batch's runs are durable, or raise having stored none."""
        keys: list[Idempotency] = []
        if key and not batch.check_only:
            readable = [each for each in batch.submissions if isinstance(each, Submission)]
            digest = f"{_digest(readable)} {batch.sweep and batch.sweep.id} {batch.first_row}"
            keys = [
                Idempotency(f"{_scoped(key, caller)}\n\n{index}", digest)
                for index in range(len(batch.submissions))
            ]
            if self._replay(keys[:1]):
                return self._replay(keys)
        prepared: list[NewRun] = []
        try:
            self._prepare_all(batch, keys, self.preparer(caller, spawner), caller, prepared)
            answers = [] if batch.check_only else self._store_all(prepared)
        except InvalidRequest:  # After any other failure the runs may exist, and need their objects.
            self.drop_objects(prepared)
            raise
        if answers:
            self.note_stored(prepared, answers)
        return answers

    def note_stored(self, offered: Sequence[NewRun], answers: Sequence[str]) -> None:
        self.drop_objects([run for run, answer in zip(offered, answers, strict=True) if answer != run.id])
        note_accepted(self._context, offered, answers)
        self._context.notifier.notify(Controller.SCHEDULE)

    def drop_objects(self, unstored: Sequence[NewRun]) -> None:
        for run in unstored:
            if run.payload.key:
                discard(self._context.objects, run.payload.key)

    def _lasting_preparer(self, snapshot: CatalogSnapshot, caller: Caller) -> Preparer:
        """Return the last request's preparer, unless something that its checks depend on has changed.

        A caller who submits in a loop is then checked once, like the rows of a batch.
        """
        checked_with = caller, snapshot, self._queues.tenants, self._queues.limits
        if not self._last or self._last[0] != checked_with:
            self._last = checked_with, Preparer(self._context, snapshot, self._queues, caller, None)
        return self._last[1]

    def _store_all(self, prepared: Sequence[NewRun]) -> list[str]:
        try:
            return self._context.write(store_all, prepared)
        except Exception as error:
            raise as_refusal(error, "batch") from error.__cause__

    def _prepare_all(
        self,
        batch: Batch,
        keys: Sequence[Idempotency],
        preparer: Preparer,
        caller: Caller,
        prepared: list[NewRun],
    ) -> None:
        faults, sweep = dict[int, str](), batch.sweep
        for index, (run_id, entry) in enumerate(zip(run_ids(), batch.submissions, strict=False)):
            try:
                if isinstance(entry, InvalidRequest):
                    raise entry
                require_right(caller, entry.algorithm, entry.queue or None)
                if sweep and entry.algorithm != sweep.algorithm:
                    raise InvalidRequest(f"The sweep is one of {sweep.algorithm}, not {entry.algorithm}.")
                if sweep and entry.notify:
                    raise InvalidRequest("A sweep's row cannot have `notify`. Give that to the sweep.")
                run = preparer.prepare(
                    run_id, entry, keys[index] if keys else None, keep=not (faults or batch.check_only)
                )
                if sweep and run.after and SWEEP_PREFIX + sweep.id in run.after:
                    self.drop_objects([run])
                    raise InvalidRequest("A sweep's row cannot come after that sweep.")
                prepared.append(
                    structs.replace(run, sweep_id=sweep.id, sweep_row=batch.first_row + index)
                    if sweep
                    else run
                )
            except (InvalidRequest, Forbidden) as error:
                faults[index] = str(error)
        if faults:
            raise BatchRefused(faults)

    async def _buffer_with_object(self, run: NewRun) -> str:
        try:
            run_id = await self._buffer.add(run)
        except (InvalidRequest, BufferFull):  # After any other failure the run may exist.
            await asyncio.to_thread(self.drop_objects, [run])
            raise
        if run_id != run.id:
            await asyncio.to_thread(self.drop_objects, [run])
        return run_id

    def _replay(self, keys: Sequence[Idempotency]) -> list[str]:
        """Return the runs that these idempotency keys have made, if any."""
        earlier = self._context.database.read(earlier_submissions, keys)
        for answer in earlier.values():
            if isinstance(answer, Conflict):
                raise answer
        if 0 < len(earlier) < len(keys):
            raise Conflict(
                "This Idempotency-Key was used for a batch of which some runs are no longer stored."
            )
        return [str(earlier[each]) for each in keys if earlier]


def _scoped(key: str, caller: Caller) -> str:
    """Prefix the key with its caller, so that each caller has keys of its own. No key holds a line break."""
    return f"{caller.title}\n{key}" if caller.title else key


def _digest(submissions: Sequence[Submission]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for submission in submissions:
        fields = {name: value for name, value in structs.asdict(submission).items() if value is not None}
        if submission.not_before_varies:
            fields.pop("not_before", None)
        # Spacing must not change the digest.
        digest.update(msgspec.json.format(fields.pop("parameters"), indent=-1))
        digest.update(msgspec.json.encode(fields, order="sorted"))
    return digest.hexdigest()
