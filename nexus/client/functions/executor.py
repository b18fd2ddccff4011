"""A `concurrent.futures.Executor` whose calls are runs. One thread submits them, and another awaits them."""

import concurrent.futures
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from nexus.client import plans, submitting, waiting
from nexus.client.errors import RunFailed
from nexus.client.functions.env import Env
from nexus.client.functions.shipment import Shipment, with_limits
from nexus.client.models import Outcome, RunOptions
from nexus.client.transport import Transport
from nexus.client.uploads import Uploads
from nexus.client.values import plain
from nexus.runner.code import pickles
from nexus.runner.data.files import File
from nexus.runs.stages import Stage
from nexus.shipping.archive import Temporary

P = ParamSpec("P")
T = TypeVar("T")

# A call that is submitted while others are awaited is first asked about after this long.
WAIT_SECONDS = 0.2
MAX_ASKED = 2000
MAX_CANCELS = 1000


class Executor(concurrent.futures.Executor):
    """Executes calls as runs.

    All calls run the code as it was at the first call. A future can be cancelled until it is done.
    """

    def __init__(self, transport: Transport, env: Env, options: RunOptions) -> None:
        self._transport = transport
        self._env = env
        self._fields = with_limits(submitting.request_fields(env.template, options), env)
        self._shipment: Shipment | None = None
        self._changed = threading.Condition()
        self._first_lock = threading.Lock()
        self._unsent: list[tuple[Future[Any], bytes]] = []
        self._unwanted: list[str] = []
        self._pending: dict[str, Future[Any]] = {}
        self._undone: set[Future[Any]] = set()
        self._is_shut_down = False
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._send_all, self._watch)]
        for thread in self._threads:
            thread.start()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future, uploads = Future[T](), Uploads()
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        shipment = self._shipment or self._ship(fn, [*args, *kwargs.values()])
        try:
            with shipment.pickling(fn):
                call = pickles.pack((fn, args, kwargs), partial(_spill, uploads))
            row = plans.encode(plain(call, "arguments", uploads.reference_to))
            self._transport.run(uploads.send())  # The caller may change its files once this has returned.
        except Exception as error:
            future.set_exception(error)
            return future
        with self._changed:
            self._unsent.append((future, row))
            self._undone.add(future)
            self._changed.notify_all()
        future.add_done_callback(self._note_done)
        return future

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Cancel the calls after Ctrl-C, whose signal reaches a process pool's workers but no runner."""
        self.shutdown(cancel_futures=kind is KeyboardInterrupt)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._is_shut_down, undone = True, list(self._undone)
            self._changed.notify_all()
        for future in undone if cancel_futures else ():
            future.cancel()
        for thread in self._threads if wait else ():
            thread.join()

    def _ship(self, first: Callable[..., object], arguments: list[object]) -> Shipment:
        with self._first_lock:
            if not self._shipment:
                attached = [each.path for each in arguments if isinstance(each, File) and each.path]
                shipment = Shipment(self._env, uploads := Uploads(), attached)
                self._fields |= shipment.of_pickled_calls(first)
                self._transport.run(uploads.send())
                self._shipment = shipment
            return self._shipment

    def _note_done(self, future: Future[Any]) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()  # Only this wakes `concurrent.futures.wait`.
        with self._changed:
            self._undone.discard(future)
            if self._is_over():
                self._changed.notify_all()

    def _forget(self, run_id: str, future: Future[Any]) -> None:
        with self._changed:
            if self._pending.pop(run_id, None) and future.cancelled():
                self._unwanted.append(run_id)
            if self._unwanted or not self._pending:
                self._changed.notify_all()

    def _is_over(self) -> bool:
        return self._is_shut_down and not (self._undone or self._pending)

    def _send_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or self._unwanted or self._is_over())
                if not (self._unsent or self._unwanted):
                    return
                calls, unwanted = self._unsent, self._unwanted[:MAX_CANCELS]
                self._unsent, self._unwanted = [], self._unwanted[MAX_CANCELS:]
            if unwanted:
                with suppress(Exception):  # The future is cancelled whatever becomes of its run.
                    self._transport.run(plans.handle_all("cancel", {"ids": unwanted}))
            self._send([each for each in calls if not each[0].done()])

    def _send(self, calls: list[tuple[Future[Any], bytes]]) -> None:
        sent = 0
        try:
            for _, runs in submitting.batches(self._fields, (row for _, row in calls)):
                for run_id in self._transport.run(submitting.store_batch({"runs": runs}, str(uuid.uuid4()))):
                    future, sent = calls[sent][0], sent + 1
                    with self._changed:
                        self._pending[run_id] = future
                        self._changed.notify_all()
                    future.add_done_callback(partial(self._forget, run_id))
        except Exception as error:
            for future, _ in calls[sent:]:
                _settle(future.set_exception, error)

    def _watch(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._is_over())
                if not (asked := dict(islice(self._pending.items(), MAX_ASKED))):
                    return
            try:
                outcomes = self._transport.run(waiting.outcomes_within(list(asked), WAIT_SECONDS))
            except Exception as error:
                for future in asked.values():
                    _settle(future.set_exception, error)
                continue
            for outcome in outcomes:
                try:
                    _settle(asked[outcome.id].set_result, self._value_of(outcome))
                except Exception as error:
                    _settle(asked[outcome.id].set_exception, error)

    def _value_of(self, outcome: Outcome) -> object:
        transport = self._transport
        if outcome.stage is Stage.COMPLETED:
            return pickles.unpack(**transport.run(waiting.value_of(transport, outcome)))
        failure = RunFailed(transport.run(plans.info(outcome.id)))
        try:
            pickled = transport.run(plans.outputs(transport, outcome.id))[pickles.EXCEPTION]
            error = pickles.unpack(pickled, [])
        except Exception:  # The process died, or the exception cannot be rebuilt here.
            raise failure from None
        raise error from failure


def _spill(uploads: Uploads, body: bytes) -> File:
    Path(path := uploads.keep(Temporary())).write_bytes(body)
    return File(path, "arguments.pickle")


def _settle(set_outcome: Callable[[Any], None], outcome: object) -> None:
    with suppress(InvalidStateError):  # It was cancelled meanwhile.
        set_outcome(outcome)
