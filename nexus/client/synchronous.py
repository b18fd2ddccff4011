"""The blocking client. `asynchronous` has the same methods."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

from nexus.client import plans
from nexus.client.models import RunInfo, RunOptions
from nexus.client.transport import PATIENCE_SECONDS, Transport


class Run:
    def __init__(self, transport: Transport, run_id: str) -> None:
        self.id = run_id
        self._transport = transport
        self._ended: RunInfo | None = None

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    def info(self) -> RunInfo:
        return self._transport.run(plans.info(self.id))

    def wait(self, timeout: float | None = None) -> RunInfo:
        """Wait until the run has ended, in any stage. A `TimeoutError` leaves the run going."""
        self._ended = self._ended or self._transport.run(plans.wait(self.id, plans.deadline_in(timeout)))
        return self._ended

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the result, and raise `RunFailed` unless the run completes.

        JSON is returned as its value, and anything else as text or bytes. If the algorithm reported an
        address, that address is returned.
        """
        return self._transport.run(plans.result(self.wait(timeout)))

    def cancel(self, reason: str | None = None) -> RunInfo:
        return self._transport.run(plans.cancel(self.id, reason))

    def release(self) -> None:
        """Release the run, if it has been held since a restore. This is for operators."""
        self._transport.run(plans.handle_whole("release", {"ids": [self.id]}))

    def delete(self) -> None:
        """Delete the run for good. It must have finished, and no other run may need it."""
        self._transport.run(plans.handle_whole("delete", {"ids": [self.id]}))

    def retry(self) -> "Run":
        return Run(self._transport, self._transport.run(plans.retry(self.id)))

    def logs(self) -> Iterator[str]:
        """Yield pieces of the run's output as they come, until it has ended.

        A run that has ended gives its last lines.
        """
        return self._transport.events(plans.logs_call(self.id))


class Sweep:
    """The runs of one `map`, in the order of their inputs."""

    def __init__(self, transport: Transport, sweep_id: str, run_ids: Sequence[str]) -> None:
        self.id = sweep_id
        self.runs = [Run(transport, run_id) for run_id in run_ids]
        self._transport = transport

    def __repr__(self) -> str:
        return f"<Sweep {self.id} of {len(self.runs)} runs>"

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Run:
        return self.runs[index]

    def results(self, timeout: float | None = None) -> list[Any]:
        """Wait for every run's result.

        Raise `RunFailed` as soon as any run fails, and leave the others going.
        """
        by_id = {run.id: run.result() for run in _as_completed(self._transport, self.runs, timeout)}
        return [by_id[run.id] for run in self.runs]

    def cancel(self, reason: str | None = None) -> None:
        self._transport.run(plans.handle_sweep("cancel", self.id, reason=reason))

    def delete(self) -> None:
        """Delete all of the sweep's finished runs for good. Raise `Refused` if any run has to stay."""
        self._transport.run(plans.handle_whole("delete", {"sweep": self.id}))

    def retry(self) -> list[Run]:
        """Retry the runs that failed or were cancelled. The new runs take their places in the sweep."""
        fresh, latest = self._transport.run(plans.retry_sweep(self.id))
        known = {run.id: run for run in self.runs} | {
            run_id: Run(self._transport, run_id) for run_id in fresh
        }
        self.runs = [known.get(run_id) or Run(self._transport, run_id) for run_id in latest]
        return [known[run_id] for run_id in fresh]


class Client:
    def __init__(
        self, url: str | None = None, token: str | None = None, patience: float = PATIENCE_SECONDS
    ) -> None:
        """The address and token default to `NEXUS_URL` and `NEXUS_TOKEN`.

        An outage is waited out for `patience` seconds.
        """
        self._transport = Transport(url, token, patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def submit(
        self,
        algorithm: str,
        parameters: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Run:
        """Submit a run, and return once it is stored. The same `key` and request give the same run."""
        return self.run(self._transport.run(plans.submit(algorithm, parameters, options, key)))

    def map(
        self,
        algorithm: str,
        inputs: Iterable[Mapping[str, Any]],
        *,
        name: str | None = None,
        max_parallel: int | None = None,
        key: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Sweep:
        """Submit one run for each input, or none if any is refused. A `key` works as it does for `submit`."""
        plan = plans.submit_many(algorithm, inputs, options, name, max_parallel, key)
        return Sweep(self._transport, *self._transport.run(plan))

    def run(self, run_id: str) -> Run:
        return Run(self._transport, run_id)

    def as_completed(self, runs: Iterable[Run], timeout: float | None = None) -> Iterator[Run]:
        """Yield each run once, when it has ended in any stage."""
        return _as_completed(self._transport, runs, timeout)


def _as_completed(transport: Transport, runs: Iterable[Run], timeout: float | None) -> Iterator[Run]:
    pending, deadline = {run.id: run for run in runs}, plans.deadline_in(timeout)
    while pending:
        for ended in transport.run(plans.next_finished(pending, deadline)):
            run = pending.pop(plans.name_among(pending, ended.id))
            run._ended = ended
            yield run
