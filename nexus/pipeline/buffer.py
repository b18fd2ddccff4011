"""Group commit: the submissions that arrive during one commit share the next.

Nothing waits for a batch to fill, and nobody is answered before their run is on disk.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from nexus.errors import Unavailable
from nexus.pipeline.context import Context, Duty
from nexus.store.submissions import MAX_BATCH, NewRun, store_batch

# Under a flood, a scheduling round for every commit would find the same full shards each time.
NUDGE_GAP_SECONDS = 0.05


class BufferFull(Unavailable):
    pass


class Buffer:
    """Used from one event loop."""

    def __init__(self, context: Context, capacity: int) -> None:
        self._context = context
        self._capacity = capacity
        self._waiting: list[tuple[NewRun, asyncio.Future[str]]] = []  # The batch being written comes first.
        self._writer = ThreadPoolExecutor(1, "buffer")
        self._draining: asyncio.Task[None] | None = None
        self._nudge_pending = False
        self._last_nudge = 0.0

    def add(self, run: NewRun) -> asyncio.Future[str]:
        """Resolves to the id for the caller: the run's own, or the one that its idempotency key has."""
        if len(self._waiting) >= self._capacity:
            raise BufferFull(f"{self._capacity} submissions are already waiting to be stored.")
        stored: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._waiting.append((run, stored))
        self._draining = self._draining or asyncio.create_task(self._drain())
        return stored

    def close(self) -> None:
        self._writer.shutdown()

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._waiting:
                batch = [run for run, _ in self._waiting[:MAX_BATCH]]
                answers: Sequence[str | Exception]
                try:
                    answers = await loop.run_in_executor(
                        self._writer, store_batch, self._context.database, batch
                    )
                except Exception as error:
                    answers = [error] * len(batch)
                if isinstance(answers[-1], Unavailable):
                    # Those behind would each wait out the same outage in turn.
                    answers = [*answers, *[answers[-1]] * (len(self._waiting) - len(batch))]
                self._answer(answers)
                if not self._nudge_pending:
                    self._nudge_pending = True
                    loop.call_at(self._last_nudge + NUDGE_GAP_SECONDS, self._nudge)
        finally:
            self._draining = None

    def _nudge(self) -> None:
        self._nudge_pending, self._last_nudge = False, asyncio.get_running_loop().time()
        self._context.signals.nudge(Duty.SCHEDULE)

    def _answer(self, answers: Sequence[str | Exception]) -> None:
        answered, self._waiting = self._waiting[: len(answers)], self._waiting[len(answers) :]
        for (_, stored), answer in zip(answered, answers, strict=True):
            if stored.cancelled():
                continue
            if isinstance(answer, str):
                stored.set_result(answer)
            else:
                stored.set_exception(answer)
