"""Keeps processes that cannot safely share a database from doing so."""

import hashlib
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import structlog
from msgspec import structs

from nexus.errors import SetupError, Unavailable
from nexus.pipeline.context import Context
from nexus.store import members
from nexus.store.database import Transaction, end_stalled_transactions
from nexus.store.members import Member, Profile, Role
from nexus.store.objects import discard

log = structlog.get_logger()

LEASE_SECONDS = 15  # Of a membership, and of each lease.
BEAT_SECONDS = 2


class Membership:
    def __init__(self, context: Context, profile: Profile) -> None:
        self._context = context
        self._profile = profile
        self._shares_objects = profile.role is not Role.EMBEDDED

    def join(self) -> None:
        """A process that clashes with ours is waited out if it has died. A live one renews its lease."""
        self._context.database.align_clock()
        self._await_enrolment(self._sharers)

    def renew(self, offers: Sequence[str] = ()) -> None:
        """Raises `SetupError` if this process stalled, and one that clashes with it joined meanwhile."""
        database = self._context.database
        self._profile = structs.replace(self._profile, offers=tuple(offers))
        database.align_clock()
        database.read(end_stalled_transactions)
        if not database.write(members.renew, self._context.holder, self._profile, LEASE_SECONDS):
            self._await_enrolment(self._sharers_if_known)

    def leave(self) -> None:
        self._context.database.write(members.renew, self._context.holder, self._profile, 0)
        self._remove_mark()

    def _await_enrolment(self, sharers: Callable[[], Collection[str] | None]) -> None:
        context = self._context
        first_seen: dict[str, float] = {}
        while clash := context.database.write(self._enrol, sharers()):
            other, why = clash
            if other.name not in first_seen:
                first_seen[other.name] = other.expires_at
                log.info("checking_whether_another_process_lives", name=other.name, seconds=LEASE_SECONDS)
            elif other.expires_at != first_seen[other.name]:
                self._remove_mark()
                raise SetupError(f"{other.name} is using {context.database.description}, {why}")
            time.sleep(0.25)

    def _remove_mark(self) -> None:
        if self._shares_objects:
            discard(self._context.objects, mark_of(self._context.holder))

    def _sharers(self) -> set[str]:
        """Leave our mark in the object store, and return the members whose marks are there."""
        if not self._shares_objects:
            return set()
        objects, name = self._context.objects, self._context.holder
        if not objects.has(mark_of(name)):
            objects.put(mark_of(name), [name.encode()])
        others = self._context.database.read(members.living)
        return {other.name for other in others if objects.has(mark_of(other.name))}

    def _sharers_if_known(self) -> set[str] | None:
        """After an outage, a store that is still down must not keep the pipeline from resuming."""
        with suppress(Unavailable):
            return self._sharers()
        return None

    def _enrol(self, tx: Transaction, sharers: Collection[str] | None) -> tuple[Member, str] | None:
        members.lock_roll(tx)
        for other in members.living(tx):
            if other.name != self._context.holder and (
                why := _clash(self._profile, other.profile, sharers is None or other.name in sharers)
            ):
                return other, why
        members.enrol(tx, self._context.holder, self._profile, LEASE_SECONDS)
        return None


def mark_of(member: str) -> str:
    """The key of an object by which the others can tell that they have the same store as this member."""
    return f"member-{hashlib.blake2b(member.encode(), digest_size=8).hexdigest()}"


def _clash(ours: Profile, theirs: Profile, have_same_objects: bool) -> str | None:
    if Role.EMBEDDED in (ours.role, theirs.role):
        return (
            "and a server without --redis-url needs a database to itself. "
            "Stop one of them, or give both the same --redis-url and start `nexus worker`."
        )
    if ours.key_ids[0] not in theirs.key_ids or theirs.key_ids[0] not in ours.key_ids:
        return (
            "and has different signing keys, so each would refuse the other's links and tokens. "
            "Give all processes the same --signing-keys file. "
            "To rotate, begin by adding the new key as the last line everywhere."
        )
    if not have_same_objects:
        return (
            "and its objects are not in this process's store, so large payloads and results would be lost. "
            "Give all processes the same --object-store-url, or one shared --data folder."
        )
    if ours.local_shard and ours.local_shard == theirs.local_shard:
        return f"and owns the local shard '{ours.local_shard}'. Give this worker another --local-shard name."
    if ours.role is theirs.role is Role.WORKER and ours.namespace != theirs.namespace:
        return (
            f"and keeps its Jobs in the namespace '{theirs.namespace}', where this worker would miss them. "
            "Give all workers the same --namespace."
        )
    return None
