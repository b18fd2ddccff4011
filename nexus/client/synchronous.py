"""The blocking client. `asynchronous` has the same methods."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, Self, Unpack

from nexus.client import plans, schedules, submitting, waiting
from nexus.client.functions.env import Env
from nexus.client.functions.executor import Executor
from nexus.client.models import PoolInfo, RunInfo, RunOptions
from nexus.client.schedules import ScheduleOptions
from nexus.client.submitting import Algorithm
from nexus.client.transport import PATIENCE_SECONDS, Transport
from nexus.runner.data.files import File
from nexus.runs.accounting.changes import Change
from nexus.runs.accounting.usage import UsageReport
from nexus.runs.schedules.views import ScheduleInfo, TickInfo


class Run(waiting.RunHandle):
    _transport: Transport

    def __init__(self, transport: Transport, run_id: str) -> None:
        super().__init__(run_id)
        self._transport = transport

    def info(self) -> RunInfo:
        return self._transport.run(plans.info(self.id))

    def wait(self, timeout: float | None = None) -> RunInfo:
        """Wait until the run has ended, in any stage. A `TimeoutError` leaves the run going."""
        return self._transport.run(self._wait(timeout))

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result, and raise `RunFailed` unless the run completes.

        JSON is returned as its value, and anything else as text or bytes. If the algorithm reported an
        address, that address is returned.
        """
        return self._transport.run(self._result(timeout))

    def cancel(self, reason: str | None = None) -> RunInfo:
        return self._transport.run(plans.cancel(self.id, reason))

    def requeue(self, reason: str | None = None) -> RunInfo:
        """Send the run SIGTERM. Once it has exited, it returns to its queue without spending a retry."""
        return self._transport.run(plans.requeue(self.id, reason))

    def release(self) -> None:
        """Release the run, if it has been held since a restore. This is for operators."""
        self._transport.run(plans.handle_all_or_raise("release", {"ids": [self.id]}))

    def delete(self) -> None:
        """Delete the run for good. It must have finished, and no other run may need it."""
        self._transport.run(plans.handle_all_or_raise("delete", {"ids": [self.id]}))

    def retry(self) -> "Run":
        return Run(self._transport, self._transport.run(plans.retry(self.id)))

    def logs(self) -> Iterator[str]:
        """Yield pieces of the run's output as they come, until it has ended.

        A run that has ended gives its last lines.
        """
        return self._transport.events(plans.logs_call(self.id))

    def reports(self, *, follow: bool = True) -> Iterator[dict[str, Any]]:
        """Yield the values of each report. With `follow`, wait for more until the run has ended."""
        reader = plans.Reports(self.id, follow)
        while not reader.is_over:
            yield from self._transport.run(reader.next_page())

    def files(self) -> dict[str, File]:
        """Return the run's outputs by name."""
        return self._transport.run(plans.outputs(self._transport, self.id))

    def stack(self) -> str:
        """Return where each thread of the run's function is at this moment."""
        return self._transport.run(plans.stack(self.id))


class Sweep(waiting.SweepHandle[Run]):
    """The runs of one `map`, in the order of their inputs."""

    _transport: Transport

    def __init__(self, transport: Transport, sweep_id: str, run_ids: plans.RunIds) -> None:
        super().__init__(sweep_id, run_ids)
        self._transport = transport

    def _handle(self, run_id: str) -> Run:
        return Run(self._transport, run_id)

    def results(self, timeout: float | None = None, *, return_exceptions: bool = False) -> list[Any]:
        """Wait for every run's result.

        Raise `RunFailed` as soon as any run fails, and leave the others going. With `return_exceptions`, that
        error takes the place of the run's result instead.
        """
        return self._transport.run(self._results(timeout, return_exceptions))

    def to_pandas(self, timeout: float | None = None) -> Any:
        """Wait for every run, and return a DataFrame with a column for each parameter and each result."""
        return self._transport.run(self._to_pandas(timeout))

    def cancel(self, reason: str | None = None) -> None:
        self._transport.run(plans.handle_sweep("cancel", self.id, reason=reason))

    def delete(self) -> None:
        """Delete all of the sweep's finished runs for good. Raise `Refused` if any run has to stay."""
        self._transport.run(plans.handle_all_or_raise("delete", {"sweep": self.id}))

    def retry(self) -> list[Run]:
        """Retry the runs that failed or were cancelled. The new runs take their places in the sweep."""
        return self._transport.run(self._retry())


class Schedule:
    def __init__(self, transport: Transport, name: str) -> None:
        self.name = name
        self._transport = transport

    def info(self) -> ScheduleInfo:
        """Return its definition, its next times and its latest ticks."""
        return self._transport.run(schedules.info(self.name))

    def ticks(self, limit: int = 100) -> list[TickInfo]:
        """Return what became of each tick, newest first."""
        return self._transport.run(schedules.ticks(self.name, limit))

    def pause(self) -> ScheduleInfo:
        return self._transport.run(schedules.act(self.name, "pause"))

    def resume(self) -> ScheduleInfo:
        return self._transport.run(schedules.act(self.name, "resume"))

    def run_now(self) -> Run:
        return Run(self._transport, self._transport.run(schedules.run_now(self.name)))

    def backfill(self, start: date, end: date | None = None) -> Sweep | None:
        """Run each tick of the period that has no run, and return their sweep if there are any.

        A day, or a time without a zone, is in the schedule's zone. A day as the end is included.
        """
        sweep_id = (self._transport.run(schedules.backfill(self.name, start, end))).sweep
        return Sweep(self._transport, *self._transport.run(plans.open_sweep(sweep_id))) if sweep_id else None

    def delete(self) -> None:
        """Delete the schedule. Its runs stay."""
        self._transport.run(schedules.delete(self.name))


class Client:
    def __init__(
        self, url: str | None = None, token: str | None = None, patience: float = PATIENCE_SECONDS
    ) -> None:
        """The address and token default to `NEXUS_URL` and `NEXUS_TOKEN`.

        An outage is waited out for `patience` seconds.
        """
        self._transport = Transport(url, token, patience)

    @classmethod
    def local(cls, folder: str | os.PathLike[str] = ".") -> Self:
        """Return a client of the folder's private server, which is started if it is not running."""
        client = cls.__new__(cls)
        client._transport = Transport(folder=Path(folder).expanduser().resolve())
        client._transport.prepare_to_run_code()
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def submit(
        self,
        algorithm: Algorithm,
        parameters: Mapping[str, Any] | None = None,
        *,
        env: Env | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Run:
        """Submit a run of a function, or of the template with this name, and return once it is stored.

        The same `key` and request give the same run.
        """
        return self.run(self._transport.run(submitting.submit(algorithm, parameters, options, env, key)))

    def map(
        self,
        algorithm: Algorithm,
        inputs: Iterable[Mapping[str, Any]],
        *,
        name: str | None = None,
        max_parallel: int | None = None,
        env: Env | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Sweep:
        """Submit one run for each input, or none if any is refused. A `key` works as it does for `submit`."""
        plan = submitting.submit_many(algorithm, inputs, options, env, name, max_parallel, key)
        return Sweep(self._transport, *self._transport.run(plan))

    def run(self, run_id: str) -> Run:
        return Run(self._transport, run_id)

    def sweep(self, sweep_id: str) -> Sweep:
        """Return an earlier sweep, with the latest run of each row. `last` names your latest sweep."""
        return Sweep(self._transport, *self._transport.run(plans.open_sweep(sweep_id)))

    def executor(self, env: Env | None = None, **options: Unpack[RunOptions]) -> Executor:
        """Return a `concurrent.futures.Executor`. Its calls are runs, with pickled arguments and values."""
        return Executor(self._transport, env or Env(), options)

    def as_completed(self, runs: Iterable[Run], timeout: float | None = None) -> Iterator[Run]:
        """Yield each run once, when it has ended in any stage."""
        watch = waiting.watch_of(runs, timeout)
        while watch:
            yield from self._transport.run(waiting.next_ended(watch))

    def create_schedule(
        self,
        name: str,
        algorithm: Algorithm,
        parameters: Mapping[str, Any] | None = None,
        *,
        cron: str,
        env: Env | None = None,
        replace: bool = False,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule:
        """Submit a run of a function or a template at each tick of `cron`, with your rights."""
        self._transport.run(schedules.create(name, algorithm, parameters, cron, env, replace, options))
        return self.schedule(name)

    def schedule(self, name: str) -> Schedule:
        return Schedule(self._transport, name)

    def schedules(self) -> list[ScheduleInfo]:
        return (self._transport.run(schedules.list_all())).items

    def pools(self) -> list[PoolInfo]:
        """Return the pools of warm runners whose runs you may read."""
        return self._transport.run(plans.pools())

    def usage(
        self, start: datetime | None = None, end: datetime | None = None, by: str | Sequence[str] = "queue"
    ) -> UsageReport:
        """Return the hours of CPU, memory and GPU held by the runs that you may read. Default: 30 days."""
        return self._transport.run(plans.usage(start, end, by))

    def changes(
        self,
        start: datetime | None = None,
        end: datetime | None = None,
        *,
        kind: str | None = None,
        name: str | None = None,
        by: str | None = None,
        limit: int = 100,
    ) -> list[Change]:
        """Return who changed what, newest first. This is for operators."""
        query = plans.period(start, end) | {"kind": kind, "name": name, "by": by}
        return self._transport.run(plans.changes(query, limit))
