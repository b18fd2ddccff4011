"""Settles what ended runners held, and stops or dismisses the runners that should not go on."""

import math
from collections.abc import Mapping, Sequence

import msgspec

from nexus.admission.capacity import ShardLoad
from nexus.admission.pools import MAX_FAILURES, OBEY_SECONDS, Pool, Runner, RunnerState, allowed_silence
from nexus.runs import pooled_outcomes
from nexus.runs.exchange import Error, RunReport
from nexus.runs.jobs import KILLED, Reason
from nexus.runs.outcomes import Outcome
from nexus.runs.pooled_outcomes import MAX_RUNNER_DEATHS, runner_stopped
from nexus.runs.stages import AttemptState, Stage
from nexus.runtime.context import Context
from nexus.service.attempts.runner_reports import store_reports
from nexus.store.database import Transaction
from nexus.store.queries import pools
from nexus.store.queries.fleet import members, sync_statuses
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.fleet.members import Role
from nexus.store.queries.pools import LeasedAttempt
from nexus.store.queries.work import job_results
from nexus.store.transitions import pools as transitions
from nexus.store.transitions.attempts import lease
from nexus.store.transitions.finish import finish
from nexus.sync.rules.statuses import State
from nexus.templates.configuration import Configuration

CHECK_SECONDS = 1
MAX_GAP_SECONDS = 30  # After a longer gap between two checks, nobody knows whether a server was up in it.


class RunnerHealth:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._checked_at = -math.inf
        # A runner's silence counts only from here, since it cannot call while no server is up.
        self._served_since = context.database.clock()

    def tend(self, by_pool: Sequence[tuple[Pool, Sequence[Runner]]]) -> bool:
        """Return whether any runner was settled, so that the pools have to be read again."""
        context, now = self._context, self._context.database.clock()
        if now >= self._checked_at + CHECK_SECONDS:
            self._check(by_pool, now)
        has_changed = False
        for pool, runners in by_pool:
            for runner in runners:
                if runner.is_over and not context.quarantine.holds("runners", runner.id):
                    with context.quarantine.guard("runners", runner.id):
                        context.write(self._settle, runner.id, context.configuration(pool.configuration_id))
                        has_changed = True
            failed_at = pool.failures and pool.failed_at
            if failed_at and any(each.first_run_at and each.run.received_at >= failed_at for each in runners):
                context.write(transitions.change_pool, pool.id, failures=0, failure=None)
        return has_changed

    def _check(self, by_pool: Sequence[tuple[Pool, Sequence[Runner]]], now: float) -> None:
        context, read = self._context, self._context.database.read
        roles = {member.profile.role for member in read(members.living)}
        if roles == {Role.WORKER} or now > self._checked_at + MAX_GAP_SECONDS:
            self._served_since = now
        self._checked_at = now
        loads = {load.terms.name: load for load in read(shard_queries.idle_loads)}
        stops, dismissals = read(pools.stops_asked_at), {}
        for pool, runners in by_pool:
            configuration = context.configuration(pool.configuration_id)
            versions = read(_versions, configuration) if configuration.originals else {}
            for runner in runners:
                if not (load := loads.get(runner.shard or "")):
                    continue
                with context.quarantine.guard("pools", runner.id):
                    if outcome := self._why_kill(runner, configuration, load, stops.get(runner.id), now):
                        context.write(transitions.kill, runner.id, outcome)
                    elif runner.state is RunnerState.EXITING:
                        continue
                    elif load.cordon:
                        dismissals[runner.id] = f"shard {runner.shard} is cordoned"
                    elif changed := self._changed_item(runner, versions.get(load.terms.name, {})):
                        dismissals[runner.id] = f"{changed} has changed"
        if dismissals:
            context.write(transitions.dismiss, dismissals)

    def _why_kill(
        self,
        runner: Runner,
        configuration: Configuration,
        load: ShardLoad,
        stop_since: float | None,
        now: float,
    ) -> Outcome | None:
        """A runner on a lost shard or node is left to its template's `onLostShard`, as a Job is."""
        run, attempt = runner.run, runner.run.attempt
        if not (attempt and attempt.started_at) or load.problem or attempt.reason_code == Reason.NODE_LOST:
            return None
        if attempt.state is AttemptState.STOPPING:
            return None

        def since(moment: float) -> float:
            return now - max(moment, self._served_since)

        if run.finished_at and not runner.holding and since(run.finished_at) > OBEY_SECONDS:
            return runner_stopped("it did not exit")
        if stop_since and since(stop_since) > OBEY_SECONDS:
            return runner_stopped("it did not stop a run that was cancelled")
        silence = since(runner.heard_at or attempt.started_at)
        if silence > allowed_silence(runner, configuration.spec):
            return pooled_outcomes.runner_is_silent(silence, runner.heard_at is not None)
        return None

    def _changed_item(self, runner: Runner, versions: Mapping[str, str]) -> str | None:
        """Name a Secret or a ConfigMap that has changed since the runner's variables were set from it."""
        known = msgspec.json.decode(runner.versions or "{}", type=dict[str, str])
        if versions.keys() - known.keys():
            document = msgspec.json.encode({**versions, **known}).decode()
            self._context.write(transitions.change_runner, runner.id, versions=document)
        return next((item for item, version in versions.items() if known.get(item, version) != version), None)

    def _settle(self, tx: Transaction, runner_id: str, configuration: Configuration) -> None:
        for runner in pools.lock_runners(tx, [runner_id]):
            pool = pools.get(tx, [runner.pool_id])[runner.pool_id]
            if leases := list(pools.lock_leases(tx, runner_id).values()):
                _settle_leases(tx, runner, leases, pool, configuration)
            if runner.failed_to_start:
                self._note_failure(tx, runner, pool)
            if not runner.run.stage.is_final:
                finish(tx, {runner_id: runner_stopped("its process has been lost")})
            transitions.forget(tx, [runner_id])

    def _note_failure(self, tx: Transaction, runner: Runner, pool: Pool) -> None:
        """Runners that were started together count as one try, since one accident may have ended them all."""
        run = runner.run
        if run.stage is Stage.SCHEDULING_FAILED:  # It has had its grace, and the chance of other shards.
            failures = max(MAX_FAILURES, pool.failures + 1)
        elif run.received_at >= max(pool.failed_at or 0, self._served_since):
            failures = pool.failures + 1
        else:
            return
        failure = job_results.encode(pooled_outcomes.pool_cannot_start(run))
        transitions.change_pool(tx, pool.id, failures=failures, failed_at=tx.now, failure=failure)


def _settle_leases(
    tx: Transaction, runner: Runner, leases: Sequence[LeasedAttempt], pool: Pool, configuration: Configuration
) -> None:
    ended = f"Runner {runner.id} ended while it held the run."
    if not runner.has_died:
        return lease.give_back(tx, leases, pool, f"{ended} That costs no retry.")
    if len(leases) > 1:  # Nobody knows which of them it was executing.
        return lease.give_back(tx, leases, pool, f"{ended} That costs no retry.", deaths=0)
    (held,) = leases
    seconds = held.seconds_left or configuration.spec.runtime_environment.deadline_seconds or math.inf
    if runner.run.failure_kind == Reason.OUT_OF_MEMORY:
        error = Error("It ran out of memory.", runner.run.failure_details, KILLED, "out-of-memory")
    elif (
        runner.run.failure_kind == Reason.RUNNER_LOST
        and tx.now > held.leased_at + seconds
        and not configuration.spec.dispatch.function
    ):
        error = Error("", kind="deadline")
    elif (held.runner_deaths or 0) + 1 < MAX_RUNNER_DEATHS:
        return lease.give_back(tx, leases, pool, f"{ended} It is tried again.", deaths=1)
    else:
        lease.close(tx, [lease.Ended(held, held.started_at)])
        return lease.conclude(tx, runner.id, {held.run_id: pooled_outcomes.lost_with(runner.run)}, {})
    return store_reports(
        tx, [(held, RunReport(held.run_id, held.number, error=error))], runner.id, pool, configuration
    )


def _versions(tx: Transaction, configuration: Configuration) -> dict[str, dict[str, str]]:
    """Return, for each shard, the versions of its current copies of what the configuration needs."""
    return {
        shard: {
            item: each.version
            for item, each in of_shard.items()
            if each.state is State.CURRENT and each.version
        }
        for shard, of_shard in sync_statuses.of_items(tx, list(configuration.needs)).items()
    }
