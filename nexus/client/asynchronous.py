"""The client for asyncio. `synchronous` says what each method does."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

from nexus.client import plans
from nexus.client.models import RunInfo, RunOptions
from nexus.client.transport import PATIENCE_SECONDS, AsyncTransport


class AsyncRun:
    def __init__(self, transport: AsyncTransport, run_id: str) -> None:
        self.id = run_id
        self._transport = transport
        self._ended: RunInfo | None = None

    def __repr__(self) -> str:
        return f"<AsyncRun {self.id}>"

    async def info(self) -> RunInfo:
        return await self._transport.run(plans.info(self.id))

    async def wait(self, timeout: float | None = None) -> RunInfo:
        self._ended = self._ended or await self._transport.run(
            plans.wait(self.id, plans.deadline_in(timeout))
        )
        return self._ended

    async def result(self, timeout: float | None = None) -> Any:
        return await self._transport.run(plans.result(await self.wait(timeout)))

    async def cancel(self, reason: str | None = None) -> RunInfo:
        return await self._transport.run(plans.cancel(self.id, reason))

    async def release(self) -> None:
        """Release the run, if it has been held since a restore. This is for operators."""
        await self._transport.run(plans.handle_whole("release", {"ids": [self.id]}))

    async def delete(self) -> None:
        """Delete the run for good. It must have finished, and no other run may need it."""
        await self._transport.run(plans.handle_whole("delete", {"ids": [self.id]}))

    async def retry(self) -> "AsyncRun":
        return AsyncRun(self._transport, await self._transport.run(plans.retry(self.id)))

    def logs(self) -> AsyncIterator[str]:
        return self._transport.events(plans.logs_call(self.id))


class AsyncSweep:
    def __init__(self, transport: AsyncTransport, sweep_id: str, run_ids: Sequence[str]) -> None:
        self.id = sweep_id
        self.runs = [AsyncRun(transport, run_id) for run_id in run_ids]
        self._transport = transport

    def __repr__(self) -> str:
        return f"<AsyncSweep {self.id} of {len(self.runs)} runs>"

    def __iter__(self) -> Iterator[AsyncRun]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> AsyncRun:
        return self.runs[index]

    async def results(self, timeout: float | None = None) -> list[Any]:
        by_id = {
            run.id: await run.result() async for run in _as_completed(self._transport, self.runs, timeout)
        }
        return [by_id[run.id] for run in self.runs]

    async def cancel(self, reason: str | None = None) -> None:
        await self._transport.run(plans.handle_sweep("cancel", self.id, reason=reason))

    async def delete(self) -> None:
        """Delete all of the sweep's finished runs for good. Raise `Refused` if any run has to stay."""
        await self._transport.run(plans.handle_whole("delete", {"sweep": self.id}))

    async def retry(self) -> list[AsyncRun]:
        fresh, latest = await self._transport.run(plans.retry_sweep(self.id))
        known = {run.id: run for run in self.runs} | {
            run_id: AsyncRun(self._transport, run_id) for run_id in fresh
        }
        self.runs = [known.get(run_id) or AsyncRun(self._transport, run_id) for run_id in latest]
        return [known[run_id] for run_id in fresh]


class AsyncClient:
    def __init__(
        self, url: str | None = None, token: str | None = None, patience: float = PATIENCE_SECONDS
    ) -> None:
        self._transport = AsyncTransport(url, token, patience)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def submit(
        self,
        algorithm: str,
        parameters: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncRun:
        return self.run(await self._transport.run(plans.submit(algorithm, parameters, options, key)))

    async def map(
        self,
        algorithm: str,
        inputs: Iterable[Mapping[str, Any]],
        *,
        name: str | None = None,
        max_parallel: int | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncSweep:
        plan = plans.submit_many(algorithm, inputs, options, name, max_parallel, key)
        return AsyncSweep(self._transport, *await self._transport.run(plan))

    def run(self, run_id: str) -> AsyncRun:
        return AsyncRun(self._transport, run_id)

    def as_completed(self, runs: Iterable[AsyncRun], timeout: float | None = None) -> AsyncIterator[AsyncRun]:
        return _as_completed(self._transport, runs, timeout)


async def _as_completed(
    transport: AsyncTransport, runs: Iterable[AsyncRun], timeout: float | None
) -> AsyncIterator[AsyncRun]:
    pending, deadline = {run.id: run for run in runs}, plans.deadline_in(timeout)
    while pending:
        for ended in await transport.run(plans.next_finished(pending, deadline)):
            run = pending.pop(plans.name_among(pending, ended.id))
            run._ended = ended
            yield run
