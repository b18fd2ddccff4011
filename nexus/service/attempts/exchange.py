"""A runner's exchange: one transaction that stores its reports and leases it the next runs."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

import msgspec
from msgspec import Struct, structs

from nexus.admission.pools import Pool
from nexus.catalog.cache import Catalog
from nexus.errors import Conflict, Forbidden, InvalidRequest, Unavailable
from nexus.runs import pooled_outcomes
from nexus.runs.exchange import MAX_HELD, ExchangeReply, ExchangeRequest, LeasedRun, stack_key
from nexus.runs.records import AttemptId
from nexus.runs.stages import LIVE
from nexus.runtime.context import Context
from nexus.service.attempts.reports import receive_result
from nexus.service.attempts.runner_reports import store_output, store_reports
from nexus.service.submit.queue_publisher import QueuePublisher
from nexus.store.database import Transaction
from nexus.store.objects import MAX_INLINE_BYTES
from nexus.store.queries import pools
from nexus.store.queries.pools import CallingRunner, LeasedAttempt
from nexus.store.transitions import pools as pool_transitions
from nexus.store.transitions.attempts import lease, observe
from nexus.store.transitions.finish import finish
from nexus.templates.configuration import Configuration
from nexus.templates.tenancy import why_barred

MAX_PAYLOAD_BYTES = 2 << 20  # This limits the payloads of one reply together.
# Near the end of a backlog a runner takes only its share. Counting is bounded by this many runners' shares.
MAX_SHARES = 8
# A share is at least this part of what was asked for, or the last few runs would cost an exchange each.
SMALLEST_PART = 16
MAX_REMEMBERED = 20_000


class TemplateMatch(Enum):
    """How a pool's configuration compares with what its template gives now."""

    PLAIN = auto()  # It is the template as it stands, so `min` applies.
    VARIANT = auto()  # It is that with a request's overrides or requirements, or with more memory.
    OUTDATED = auto()
    UNKNOWN = auto()


class Answer(Struct, frozen=True):
    reply: ExchangeReply
    may_wait: float = 0  # For this many seconds nothing will change, unless the runner is woken.
    idle_since: float | None = None


class Exchanges:
    def __init__(self, context: Context, catalog: Catalog, queues: QueuePublisher) -> None:
        self._context = context
        self._catalog = catalog
        self._queues = queues
        self._pools: dict[str, Pool] = {}  # By runner. Only the fields that never change are used.

    def known_pool_of(self, runner: AttemptId) -> Pool | None:
        return self._pools.get(runner.run_id)

    def pool_of(self, runner: AttemptId) -> Pool:
        if pool := self.known_pool_of(runner):
            return pool
        if not (pool := self._context.database.read(pools.of_runner, runner.run_id)):
            raise _has_ended(runner)
        if len(self._pools) >= MAX_REMEMBERED:
            self._pools = {}
        self._pools[runner.run_id] = pool
        return pool

    def exchange(self, runner: AttemptId, request: ExchangeRequest, *, is_follow_up: bool = False) -> Answer:
        """`is_follow_up` is for a second look after a wait, when the request's reports are stored already."""
        context, pool = self._context, self.pool_of(runner)
        configuration = context.configuration(pool.configuration_id)
        request = structs.replace(request, reports=[], logs=[], stack=None) if is_follow_up else request
        self._store_large_results(runner, request)
        template_match = self._match_template(pool, configuration)
        return context.write(_Exchange(context, runner, request, pool, configuration, template_match).apply)

    def _store_large_results(self, runner: AttemptId, request: ExchangeRequest) -> None:
        """Put large results in the object store and finish their runs, before the exchange's transaction."""
        for report in request.reports:
            if report.result and not report.error and len(report.result) * 4 > MAX_INLINE_BYTES:
                body, attempt = report.result.encode(), AttemptId(report.id, report.attempt)
                if len(body) > MAX_INLINE_BYTES and "\0" not in report.id:
                    if self._context.database.read(pools.holder_of, attempt) == runner.run_id:
                        receive_result(
                            self._context, attempt, io.BytesIO(body), len(body), report.content_type
                        )
                    report.result = None

    def _match_template(self, pool: Pool, configuration: Configuration) -> TemplateMatch:
        overrides = configuration.overrides and msgspec.json.encode(configuration.overrides)
        added = configuration.callers_requirements
        tenants = self._queues.tenants
        if (tenant := tenants.get(pool.lane.queue)) is None:
            return TemplateMatch.UNKNOWN
        try:
            terms = self._catalog.snapshot.terms.get(pool.algorithm)
            if terms and why_barred(terms, pool.lane.queue, tenants):
                return TemplateMatch.OUTDATED
            current = self._catalog.snapshot.configuration(
                pool.algorithm, overrides or None, None if added is None else tuple(added), tenant
            )
        except InvalidRequest:
            return TemplateMatch.OUTDATED
        except Unavailable:
            return TemplateMatch.UNKNOWN
        if current.id == configuration.id:
            return TemplateMatch.VARIANT if overrides or added or pool.lane.depth else TemplateMatch.PLAIN
        resized = current.spec.model_copy(update={"compute_resources": configuration.spec.compute_resources})
        has_grown = current.spec.dispatch.memory_growth and resized == configuration.spec
        return TemplateMatch.VARIANT if has_grown else TemplateMatch.OUTDATED


@dataclass(frozen=True)
class _Exchange:
    context: Context
    runner: AttemptId
    request: ExchangeRequest
    pool: Pool
    configuration: Configuration
    template_match: TemplateMatch

    def apply(self, tx: Transaction) -> Answer:
        request, runner_id = self.request, self.runner.run_id
        caller = self._admit(tx)
        if caller.heard_attempt not in (None, self.runner.number):  # Its earlier process held runs.
            return Answer(ExchangeReply([], request.holding, more=False, exit=True))

        # 1. Store what it reports, and take back whatever it neither reports nor holds.
        leases = pools.lock_leases(tx, runner_id) if caller.holding else {}
        store_output(tx, request.logs, leases, self.context.log_limit)
        reports = [
            (leases.pop(report.id), report)
            for report in request.reports
            if report.id in leases and leases[report.id].number == report.attempt
        ]
        store_reports(tx, reports, runner_id, self.pool, self.configuration)
        kept = {run_id: leases.pop(run_id) for run_id in request.holding if run_id in leases}
        if leases:
            self._take_back(tx, leases)
        graces = {
            run_id: max(0, held.stop_since - tx.now)
            for run_id, held in kept.items()
            if held.stop_since and held.finished_at is None
        }
        stop = [
            run_id
            for run_id in request.holding
            if (run_id not in kept or kept[run_id].stop_since)
            and not (run_id in graces and run_id in request.stopping)
        ]
        first = next(iter(kept.values()), None)
        if first and not (first.started_at or first.finished_at or first.run_id in tx.effects.finished_runs):
            lease.mark_started(tx, first)

        # 2. Lease it the next runs, unless it is to exit.
        done = caller.runs_done + len(reports)
        dismissal = self._why_exit(caller, done)
        may_take = bool(request.take) and not (dismissal or caller.is_paused)
        taken, left_runs = self._lease(tx, caller, kept, done) if may_take else ([], False)

        # 3. Record the runner's state. A runner that has had nothing to do for long enough exits.
        holding = len(kept) + len(taken)
        is_idle = not holding and bool(request.take) and not left_runs
        idle_since = ((not reports and caller.idle_since) or tx.now) if is_idle else None
        may_wait = math.inf
        if idle_since and not dismissal:
            dismissal, may_wait = self._why_idle_exit(tx, tx.now - idle_since)
        changes: dict[str, object] = {"attempt": self.runner.number, "sequence": request.sequence}
        changes |= {"heard_at": tx.now, "holding": holding, "runs_done": done, "idle_since": idle_since}
        if taken and not caller.first_run_at:
            changes["first_run_at"] = tx.now
        if dismissal and not caller.dismissal:
            changes |= {"dismissal": dismissal, "dismissed_at": tx.now}
            tx.effects.may_admit_more = True
        stack_of = caller.stack_of if request.stack is None else None
        if caller.stack_of and not stack_of:
            changes |= {"stack_of": None, "stack": request.stack}
            tx.effects.to_wake.add(stack_key(runner_id))
        pool_transitions.change_runner(tx, runner_id, **changes)
        if dismissal and not (holding or caller.is_final):
            finish(tx, {runner_id: pooled_outcomes.runner_exits(dismissal)})
        if self.template_match is not TemplateMatch.UNKNOWN and caller.keeps_warm != (
            self.template_match is TemplateMatch.PLAIN
        ):
            pool_transitions.change_pool(tx, self.pool.id, keeps_warm=not caller.keeps_warm)
            tx.effects.may_admit_more = True
        has_news = taken or stop or stack_of or (dismissal and not (request.leaving and holding))
        reply = ExchangeReply(taken, stop, left_runs, bool(dismissal), stack_of, graces)
        return Answer(reply, 0 if has_news else may_wait, idle_since)

    def _admit(self, tx: Transaction) -> CallingRunner:
        caller = pools.lock_calling_runner(tx, self.runner.run_id)
        if caller is None or caller.attempt != self.runner.number or caller.state not in LIVE:
            raise _has_ended(self.runner)
        # An earlier request that arrives late would give back the runs that a later one has taken.
        if caller.heard_attempt == self.runner.number and self.request.sequence < (caller.sequence or 0):
            raise Conflict(
                f"The sequence {self.request.sequence} is below {caller.sequence}, which was used."
            )
        # The dispatcher may be about to move a runner that it believes has not started.
        if caller.started_at is None and not observe.note_signs_of_life(tx, [self.runner])[0]:
            raise _has_ended(self.runner)
        return caller

    def _take_back(self, tx: Transaction, leases: Mapping[str, LeasedAttempt]) -> None:
        # A failure that was reported just now may have cancelled some of them, as its children.
        cancelled = set(tx.effects.finished_runs)
        as_they_are = [
            structs.replace(held, finished_at=tx.now) if run_id in cancelled else held
            for run_id, held in leases.items()
        ]
        lease.give_back(
            tx, as_they_are, self.pool, "Its runner gave it back unfinished. That costs no retry."
        )

    def _why_exit(self, caller: CallingRunner, runs_done: int) -> str | None:
        if caller.dismissal or caller.is_final:
            return caller.dismissal or "it has been ended"
        if self.request.leaving:
            return "it was asked to stop"
        if caller.is_cordoned:
            return f"shard {caller.shard} is cordoned"
        return f"it has executed {runs_done:,} runs" if runs_done >= self._max_runs else None

    @property
    def _max_runs(self) -> float:
        """The Python runner replaces its child by itself, which is cheaper than a new Job."""
        dispatch = self.configuration.spec.dispatch
        return (not dispatch.function and dispatch.runners and dispatch.runners.max_runs) or math.inf

    def _why_idle_exit(self, tx: Transaction, idle_for: float) -> tuple[str | None, float]:
        """Return why an idle runner exits now or, if it stays, the seconds until that may change."""
        limits = self.configuration.spec.dispatch.pool
        assert limits
        if self.template_match is TemplateMatch.OUTDATED:
            return "its template has changed", 0
        if idle_for < limits.idle_seconds:
            return None, limits.idle_seconds - idle_for
        if limits.min and self.template_match is not TemplateMatch.VARIANT:
            pools.lock_pool(tx, self.pool.id)  # Or two runners could each count on the other to stay.
            others = (each for each in pools.runners_of(tx, [self.pool.id]) if each.id != self.runner.run_id)
            if sum(bool(each.heard_at and not each.dismissal) for each in others) < limits.min:
                return None, math.inf
        return f"it has had nothing to do for {limits.idle_seconds:,} s", 0

    def _lease(
        self, tx: Transaction, caller: CallingRunner, kept: Mapping[str, LeasedAttempt], runs_done: int
    ) -> tuple[list[LeasedRun], bool]:
        """Return the runs, and whether any are left waiting."""
        lane, held = self.pool.lane, len(kept)
        count = int(min(self.request.take, MAX_HELD - held, self._max_runs - runs_done - held))
        candidates = pools.lock_candidates(tx, lane, max(0, count) + 1)
        if count > 1 and len(candidates) > 1 and (shares := min(caller.pool_size, MAX_SHARES)) > 1:
            is_all = len(candidates) <= count
            waiting = len(candidates) if is_all else pools.count_waiting(tx, lane, (count + held) * shares)
            count = min(count, max(math.ceil((waiting + held) / shares) - held, count // SMALLEST_PART))
        seqs, size = list[int](), 0
        # A run that was held by a runner that died goes alone, so that a second death is known to be its own.
        for each in (
            candidates[: max(0, count)] if all(x.runner_deaths is None for x in kept.values()) else ()
        ):
            size += min(each.payload_size, MAX_INLINE_BYTES)
            if size > MAX_PAYLOAD_BYTES or (each.runner_deaths is not None and (seqs or held)):
                break
            seqs.append(each.seq)
            if each.runner_deaths is not None:
                break
        left_runs = len(candidates) > len(seqs)
        if not seqs:
            return [], left_runs
        starts_now = not held and len(seqs) == 1
        rows = lease.lease(tx, seqs, self.pool, self.runner.run_id, caller.shard, starts_now=starts_now)
        if self.pool.sources_key and not caller.may_memoize:  # Its shard has other files or Secrets.
            lease.withdraw_memos(tx, seqs)
        return [self._as_leased(tx.now, *row[1:-1]) for row in rows], left_runs

    def _as_leased(
        self,
        now: float,
        run_id: str,
        number: int,
        received_at: float,
        payload: bytes | None,
        seconds_left: int | None,
        has_inputs: bool | None,
        parent: str | None,
        parent_algorithm: str | None,
        code: str | None,
        scheduled_time: str | None,
    ) -> LeasedRun:
        return LeasedRun(
            run_id,
            number,
            self.context.credentials.token_for(AttemptId(run_id, number)),
            now - received_at,
            payload.decode() if payload else None,
            seconds_left or self.configuration.spec.runtime_environment.deadline_seconds,
            bool(has_inputs),
            parent,
            parent_algorithm,
            code,
            scheduled_time,
        )


def _has_ended(runner: AttemptId) -> Forbidden:
    return Forbidden(f"{runner.run_id} is not a runner, or its attempt {runner.number} has ended.")
