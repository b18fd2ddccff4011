"""What the routes work with."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from fastapi import Depends
from starlette.requests import Request

from nexus.access.rates import RateLimit
from nexus.api.auth.policy import caller_of
from nexus.api.bodies import Bodies
from nexus.api.feed import Feed
from nexus.api.slots import LongCall, Slots
from nexus.api.waiters import Waiters
from nexus.catalog.cache import Catalog
from nexus.errors import NotFound
from nexus.runs.records import Run
from nexus.runtime.context import Context
from nexus.service.explain import Explainer
from nexus.service.permissions import require_managing, require_reading
from nexus.service.submit.intake import Intake
from nexus.store.queries import runs

SCOPE_KEY = "nexus.services"


class LoopHealth(Protocol):
    """Of the process's background loops."""

    stalled: list[str]
    broken: list[str]
    set_aside: dict[str, int]
    full_disks: list[str]

    @property
    def can_write(self) -> bool: ...


@dataclass(frozen=True)
class Services:
    context: Context
    catalog: Catalog
    intake: Intake
    explainer: Explainer
    bodies: Bodies
    waiters: Waiters
    feed: Feed
    health: Callable[[], LoopHealth]
    slots: Slots
    rate_limit: RateLimit | None = None
    path_prefix: str = ""  # That of the public address.

    def find_run(self, run_id: str, algorithm: str | None = None) -> Run:
        """The v1 protocol names a run by its algorithm as well as its id. Nobody's rights are checked."""
        run = self.context.database.read(runs.get, run_id)
        if run is None or algorithm not in (None, run.algorithm):
            raise NotFound(f"There is no run {run_id}" + (f" of {algorithm}." if algorithm else "."))
        return run

    def run_to_read(self, request: Request, run_id: str, algorithm: str | None = None) -> Run:
        run = self.find_run(run_id, algorithm)
        require_reading(self.context.database, caller_of(request), run)
        return run

    def run_to_change(self, request: Request, run_id: str, algorithm: str | None = None) -> Run:
        run = self.find_run(run_id, algorithm)
        require_managing(self.context.database, caller_of(request), run)
        return run


def services_of(request: Request) -> Services:
    services: Services = request.scope[SCOPE_KEY]
    return services


def counted_as(kind: LongCall) -> Any:
    """A route's dependency. It holds a slot until the last byte of the answer has been sent."""

    async def hold_slot(request: Request) -> AsyncIterator[None]:
        with services_of(request).slots.hold(kind, caller_of(request).name):
            yield

    return Depends(hold_slot)


async def await_end(request: Request, finished: asyncio.Event, seconds: float) -> None:
    """Until the event is set, the time is up, or the caller has hung up."""

    async def notice_hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        finished.set()

    with services_of(request).slots.hold(LongCall.WAIT, caller_of(request).name), suppress(TimeoutError):
        watcher = asyncio.create_task(notice_hang_up())
        try:
            await asyncio.wait_for(finished.wait(), seconds)
        finally:
            watcher.cancel()
