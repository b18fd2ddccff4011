"""The client for asyncio. `synchronous` says what each method does."""

import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, Self, Unpack

from nexus.client import plans, schedules, submitting, waiting
from nexus.client.functions.env import Env
from nexus.client.models import PoolInfo, RunInfo, RunOptions
from nexus.client.schedules import ScheduleOptions
from nexus.client.submitting import Algorithm
from nexus.client.transport import PATIENCE_SECONDS, AsyncTransport
from nexus.runner.data.files import File
from nexus.runs.accounting.changes import Change
from nexus.runs.accounting.usage import UsageReport
from nexus.runs.schedules.views import ScheduleInfo, TickInfo


class AsyncRun(waiting.RunHandle):
    _transport: AsyncTransport

    def __init__(self, transport: AsyncTransport, run_id: str) -> None:
        super().__init__(run_id)
        self._transport = transport

    async def info(self) -> RunInfo:
        return await self._transport.run(plans.info(self.id))

    async def wait(self, timeout: float | None = None) -> RunInfo:
        return await self._transport.run(self._wait(timeout))

    async def result(self, timeout: float | None = None) -> Any:
        return await self._transport.run(self._result(timeout))

    async def cancel(self, reason: str | None = None) -> RunInfo:
        return await self._transport.run(plans.cancel(self.id, reason))

    async def requeue(self, reason: str | None = None) -> RunInfo:
        """Send the run SIGTERM. Once it has exited, it returns to its queue without spending a retry."""
        return await self._transport.run(plans.requeue(self.id, reason))

    async def release(self) -> None:
        """Release the run, if it has been held since a restore. This is for operators."""
        await self._transport.run(plans.handle_all_or_raise("release", {"ids": [self.id]}))

    async def delete(self) -> None:
        """Delete the run for good. It must have finished, and no other run may need it."""
        await self._transport.run(plans.handle_all_or_raise("delete", {"ids": [self.id]}))

    async def retry(self) -> "AsyncRun":
        return AsyncRun(self._transport, await self._transport.run(plans.retry(self.id)))

    def logs(self) -> AsyncIterator[str]:
        return self._transport.events(plans.logs_call(self.id))

    async def reports(self, *, follow: bool = True) -> AsyncIterator[dict[str, Any]]:
        reader = plans.Reports(self.id, follow)
        while not reader.is_over:
            for values in await self._transport.run(reader.next_page()):
                yield values

    async def files(self) -> dict[str, File]:
        return await self._transport.run(plans.outputs(self._transport, self.id))

    async def stack(self) -> str:
        return await self._transport.run(plans.stack(self.id))


class AsyncSweep(waiting.SweepHandle[AsyncRun]):
    _transport: AsyncTransport

    def __init__(self, transport: AsyncTransport, sweep_id: str, run_ids: plans.RunIds) -> None:
        super().__init__(sweep_id, run_ids)
        self._transport = transport

    def _handle(self, run_id: str) -> AsyncRun:
        return AsyncRun(self._transport, run_id)

    async def results(self, timeout: float | None = None, *, return_exceptions: bool = False) -> list[Any]:
        return await self._transport.run(self._results(timeout, return_exceptions))

    async def to_pandas(self, timeout: float | None = None) -> Any:
        return await self._transport.run(self._to_pandas(timeout))

    async def cancel(self, reason: str | None = None) -> None:
        await self._transport.run(plans.handle_sweep("cancel", self.id, reason=reason))

    async def delete(self) -> None:
        """Delete all of the sweep's finished runs for good. Raise `Refused` if any run has to stay."""
        await self._transport.run(plans.handle_all_or_raise("delete", {"sweep": self.id}))

    async def retry(self) -> list[AsyncRun]:
        return await self._transport.run(self._retry())


class AsyncSchedule:
    def __init__(self, transport: AsyncTransport, name: str) -> None:
        self.name = name
        self._transport = transport

    async def info(self) -> ScheduleInfo:
        return await self._transport.run(schedules.info(self.name))

    async def ticks(self, limit: int = 100) -> list[TickInfo]:
        return await self._transport.run(schedules.ticks(self.name, limit))

    async def pause(self) -> ScheduleInfo:
        return await self._transport.run(schedules.act(self.name, "pause"))

    async def resume(self) -> ScheduleInfo:
        return await self._transport.run(schedules.act(self.name, "resume"))

    async def run_now(self) -> AsyncRun:
        return AsyncRun(self._transport, await self._transport.run(schedules.run_now(self.name)))

    async def backfill(self, start: date, end: date | None = None) -> AsyncSweep | None:
        sweep_id = (await self._transport.run(schedules.backfill(self.name, start, end))).sweep
        return (
            AsyncSweep(self._transport, *await self._transport.run(plans.open_sweep(sweep_id)))
            if sweep_id
            else None
        )

    async def delete(self) -> None:
        await self._transport.run(schedules.delete(self.name))


class AsyncClient:
    def __init__(
        self, url: str | None = None, token: str | None = None, patience: float = PATIENCE_SECONDS
    ) -> None:
        self._transport = AsyncTransport(url, token, patience)

    @classmethod
    def local(cls, folder: str | os.PathLike[str] = ".") -> Self:
        client = cls.__new__(cls)
        client._transport = AsyncTransport(folder=Path(folder).expanduser().resolve())
        client._transport.prepare_to_run_code()
        return client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def submit(
        self,
        algorithm: Algorithm,
        parameters: Mapping[str, Any] | None = None,
        *,
        env: Env | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncRun:
        return self.run(
            await self._transport.run(submitting.submit(algorithm, parameters, options, env, key))
        )

    async def map(
        self,
        algorithm: Algorithm,
        inputs: Iterable[Mapping[str, Any]],
        *,
        name: str | None = None,
        max_parallel: int | None = None,
        env: Env | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncSweep:
        plan = submitting.submit_many(algorithm, inputs, options, env, name, max_parallel, key)
        return AsyncSweep(self._transport, *await self._transport.run(plan))

    def run(self, run_id: str) -> AsyncRun:
        return AsyncRun(self._transport, run_id)

    async def sweep(self, sweep_id: str) -> AsyncSweep:
        return AsyncSweep(self._transport, *await self._transport.run(plans.open_sweep(sweep_id)))

    async def as_completed(
        self, runs: Iterable[AsyncRun], timeout: float | None = None
    ) -> AsyncIterator[AsyncRun]:
        watch = waiting.watch_of(runs, timeout)
        while watch:
            for run in await self._transport.run(waiting.next_ended(watch)):
                yield run

    async def create_schedule(
        self,
        name: str,
        algorithm: Algorithm,
        parameters: Mapping[str, Any] | None = None,
        *,
        cron: str,
        env: Env | None = None,
        replace: bool = False,
        **options: Unpack[ScheduleOptions],
    ) -> AsyncSchedule:
        await self._transport.run(schedules.create(name, algorithm, parameters, cron, env, replace, options))
        return self.schedule(name)

    def schedule(self, name: str) -> AsyncSchedule:
        return AsyncSchedule(self._transport, name)

    async def schedules(self) -> list[ScheduleInfo]:
        return (await self._transport.run(schedules.list_all())).items

    async def pools(self) -> list[PoolInfo]:
        return await self._transport.run(plans.pools())

    async def usage(
        self, start: datetime | None = None, end: datetime | None = None, by: str | Sequence[str] = "queue"
    ) -> UsageReport:
        return await self._transport.run(plans.usage(start, end, by))

    async def changes(
        self,
        start: datetime | None = None,
        end: datetime | None = None,
        *,
        kind: str | None = None,
        name: str | None = None,
        by: str | None = None,
        limit: int = 100,
    ) -> list[Change]:
        query = plans.period(start, end) | {"kind": kind, "name": name, "by": by}
        return await self._transport.run(plans.changes(query, limit))
