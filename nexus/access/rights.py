"""Roles, the limits on them, and the callers who hold them."""

from enum import StrEnum
from functools import lru_cache
from typing import Annotated

import msgspec

from nexus.runs.records import AttemptId


class Role(StrEnum):
    """Each can do all that those above it can."""

    VIEWER = "viewer"  # Reads runs.
    SUBMITTER = "submitter"  # Submits runs, and cancels its own.
    OPERATOR = "operator"  # Cancels anyone's, and reports on them.


_INCLUDED = {role: frozenset(list(Role)[: index + 1]) for index, role in enumerate(Role)}


# An empty list that is spelt out reads as "none", and would mean "all".
_Names = Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]


class Grant(msgspec.Struct, frozen=True, cache_hash=True, omit_defaults=True, forbid_unknown_fields=True):
    """A role over the runs that match both lists. One that is left out matches all."""

    role: Role
    algorithms: _Names = ()
    queues: _Names = ()

    @property
    def is_limited(self) -> bool:
        return bool(self.algorithms or self.queues)

    def covers(self, algorithm: str, queue: str | None) -> bool:
        """Without a queue: whether it covers any run of the algorithm."""
        return (not self.algorithms or algorithm in self.algorithms) and (
            not self.queues or queue is None or queue in self.queues
        )

    def __str__(self) -> str:
        algorithms = f" of {', '.join(self.algorithms)}" if self.algorithms else ""
        queues = f" in queue {', '.join(self.queues)}" if self.queues else ""
        return f"{self.role}{algorithms}{queues}"


Grants = tuple[Grant, ...]
UNLIMITED: Grants = (Grant(Role.OPERATOR),)


class Caller(msgspec.Struct, frozen=True):
    """An attempt has its run's submitter's name and grants, and uses those only to submit."""

    name: str | None  # None if nobody was authenticated.
    grants: Grants
    attempt: AttemptId | None = None

    def grants_as(self, role: Role) -> Grants:
        return _grants_as(self.grants, role)

    def holds(self, role: Role, algorithm: str, queue: str | None = None) -> bool:
        for grant in self.grants:  # noqa: SIM110 (a generator shows in the cost of an accept)
            if role in _INCLUDED[grant.role] and grant.covers(algorithm, queue):
                return True
        return False

    def holds_everywhere(self, role: Role) -> bool:
        return not all(grant.is_limited for grant in self.grants_as(role))

    @property
    def reads_all_runs(self) -> bool:
        return not self.attempt and self.holds_everywhere(Role.VIEWER)

    def reads_all_of(self, queue: str) -> bool:
        return not self.attempt and any(
            not grant.algorithms and (not grant.queues or queue in grant.queues) for grant in self.grants
        )

    @property
    def title(self) -> str | None:
        """As the history has it."""
        return f"run {self.attempt.run_id}" if self.attempt else self.name

    def __str__(self) -> str:
        return f"{self.name} ({'; '.join(map(str, self.grants)) or 'no role'})"


ANYONE = Caller(None, UNLIMITED)


@lru_cache(maxsize=1024)
def delegated_grants_of(grants: Grants) -> str | None:
    """What a run keeps of its submitter's rights, for its own children. None if they have no limits."""
    passed_on = _grants_as(grants, Role.SUBMITTER)
    if not all(grant.is_limited for grant in passed_on):
        return None
    return msgspec.json.encode(passed_on).decode()


def inherited(delegated_grants: str | None) -> Grants:
    return UNLIMITED if delegated_grants is None else msgspec.json.decode(delegated_grants, type=Grants)


@lru_cache(maxsize=1024)
def _grants_as(grants: Grants, role: Role) -> Grants:
    return tuple(grant for grant in grants if role in _INCLUDED[grant.role])
