"""The objects that the routes work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from starlette.requests import Request

from nexus.access.rates import RateLimit
from nexus.api.auth.login import Login
from nexus.api.auth.policy import caller_of
from nexus.api.bodies import Bodies
from nexus.api.slots import Slots
from nexus.catalog.cache import Catalog
from nexus.runs.records import Run
from nexus.runtime.context import Context
from nexus.service.attempts.exchange import Exchanges
from nexus.service.reading.explain import Explainer
from nexus.service.reading.feed import Feed
from nexus.service.reading.waiters import Waiters
from nexus.service.runs import find_run, run_to_change, run_to_read
from nexus.service.schedules.owners import Owners
from nexus.service.submit.intake import Intake
from nexus.service.sweep_table.reader import TableReader

SCOPE_KEY = "nexus.services"


class LoopHealth(Protocol):
    """The health of the process's control loops."""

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
    exchanges: Exchanges
    feed: Feed
    health: Callable[[], LoopHealth]
    slots: Slots
    owners: Owners
    tables: TableReader
    rate_limit: RateLimit | None = None
    path_prefix: str = ""  # This is the path of the public address.
    login: Login | None = None

    def find_run(self, run_id: str, algorithm: str | None = None) -> Run:
        return find_run(self.context, run_id, algorithm)

    def run_to_read(self, request: Request, run_id: str, algorithm: str | None = None) -> Run:
        return run_to_read(self.context, caller_of(request), run_id, algorithm)

    def run_to_change(self, request: Request, run_id: str, algorithm: str | None = None) -> Run:
        return run_to_change(self.context, caller_of(request), run_id, algorithm)


def services_of(request: Request) -> Services:
    services: Services = request.scope[SCOPE_KEY]
    return services
