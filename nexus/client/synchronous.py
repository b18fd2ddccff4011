"""The blocking client. `asynchronous` has the same methods."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, Unpack

from nexus.client import plans, waiting
from nexus.client.models import PoolInfo, RunInfo, RunOptions
from nexus.client.transport import PATIENCE_SECONDS, Transport


class Run(waiting.RunHandle):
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


class Sweep(waiting.SweepHandle[Run]):
    """The runs of one `map`, in the order of their inputs."""

    def __init__(self, transport: Transport, sweep_id: str, run_ids: plans.RunIds) -> None:
        super().__init__(sweep_id, run_ids)
        self._transport = transport

    def _handle(self, run_id: str) -> Run:
        return Run(self._transport, run_id)

    def results(self, timeout: float | None = None) -> list[Any]:
        """Wait for every run's result.

        Raise `RunFailed` as soon as any run fails, and leave the others going.
        """
        return self._transport.run(self._results(timeout))

    def cancel(self, reason: str | None = None) -> None:
        self._transport.run(plans.handle_sweep("cancel", self.id, reason=reason))

    def delete(self) -> None:
        """Delete all of the sweep's finished runs for good. Raise `Refused` if any run has to stay."""
        self._transport.run(plans.handle_whole("delete", {"sweep": self.id}))

    def retry(self) -> list[Run]:
        """Retry the runs that failed or were cancelled. The new runs take their places in the sweep."""
        return self._transport.run(self._retry())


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
        watch = waiting.watch_of(runs, timeout)
        while watch:
            yield from self._transport.run(waiting.next_ended(watch))

    def pools(self) -> list[PoolInfo]:
        """Return the pools of warm runners whose runs you may read."""
        return self._transport.run(plans.pools())
