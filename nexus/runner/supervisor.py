"""The runner's main process. It fetches runs, has a child execute them one at a time, and reports them.

No code of the scientist's runs here, so a cancel, a deadline or a crash costs only the child.
"""

from __future__ import annotations

import math
import os
import select
import signal
import sys
import time
from collections import deque
from typing import Any

from . import messages
from .calls import Refused
from .supervision.exchange import Exchanger
from .supervision.execution import BATCH_SECONDS, MAX_SLOW_SECONDS, Execution, Pace
from .supervision.process import PREPARE_SECONDS, Child

WAIT_SECONDS = 30
QUIET_SECONDS = 0.5  # While there are runs, the server hears from us this often or holds a request open.
TICK_SECONDS = 0.05
MAX_HOLD_SECONDS = 2 * BATCH_SECONDS
DEADLINE_GRACE_SECONDS = 5
LEAVING_SECONDS = 20  # A pod has 30 s after SIGTERM.
# How long a runner waits for its server to come back. It depends on what would be lost with the runner.
PATIENCE_WHEN_IDLE, PATIENCE_AT_START, PATIENCE_WITH_REPORTS = 60, 600, 24 * 3600
LAST_OUTPUT_BYTES = 4096


class Supervisor:
    def __init__(self) -> None:
        self._function = os.environ["NEXUS_FUNCTION"]
        self._max_runs = float(os.environ.get("NEXUS_MAX_RUNS", "inf"))
        self._import_seconds = float(os.environ.get("NEXUS_IMPORT_SECONDS", "inf"))
        self._wake_ups, wake_up = os.pipe()
        os.set_blocking(wake_up, False)
        signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note_signal)
        self._exchanger = Exchanger(os.environ["NEXUS_WORK_URL"], wake_up)
        self._fetched: deque[dict[str, Any]] = deque()
        self._current: Execution | None = None
        self._child: Child | None = Child()
        self._import_error: dict[str, Any] | None = None
        self._import_tried_at = 0.0
        self._last_output = b""
        self._pace = Pace()
        self._free_since = time.monotonic()
        self._low_mark = -1  # When only so many fetched runs are left, more are asked for.
        self._has_backlog = False  # This is true if runs were left waiting when we last got some.
        self._is_leaving = False
        self._interrupt_at = math.inf
        self._stack: str | None = None  # This is the child's stack, which the next exchange carries.

    def run(self) -> None:
        try:
            while True:
                self._check_times()
                self._start_next()
                if self._is_done():
                    return
                self._exchange_if_due()
                self._await_news()
        finally:
            self._end_child(gently=not self._current)

    def _note_signal(self, *_: object) -> None:
        """Set the time at which the current run is interrupted.

        The child gets no signal, so it may finish its run in the time left, and cannot answer a signal with a
        false success.
        """
        self._interrupt_at = min(self._interrupt_at, time.monotonic() + LEAVING_SECONDS)

    def _is_done(self) -> bool:
        exchanger = self._exchanger
        if self._current or self._fetched:
            return False
        if exchanger.failing_since is None:
            return self._is_leaving and not (exchanger.call or exchanger.has_news)
        patience = PATIENCE_WHEN_IDLE if exchanger.was_heard else PATIENCE_AT_START
        patience = PATIENCE_WITH_REPORTS if exchanger.owes_server else patience
        return time.monotonic() > min(exchanger.failing_since + patience, self._interrupt_at + 5)

    def _check_times(self) -> None:
        now, current, child = time.monotonic(), self._current, self._child
        if self._interrupt_at < math.inf:
            self._leave()
        if current and child:
            if now > min(self._interrupt_at, current.kill_at or math.inf):
                self._interrupt()
            elif now > current.deadline + DEADLINE_GRACE_SECONDS:
                child.signal(signal.SIGKILL)
            elif now > current.deadline and not current.is_overdue:
                current.is_overdue = True
                child.signal(signal.SIGTERM)
        elif child and not child.is_ready and time.time() > child.ready_by:
            self._fail_import({"cause": f"It was not ready after {child.ready_by - child.began_at:.0f} s."})
        # The first run always stays, or a slow import would have every run given back for ever.
        kept = 0 if self._current else 1
        if len(self._fetched) > kept and (
            self._is_slow(now) or now > self._fetched[kept]["fetchedAt"] + MAX_HOLD_SECONDS
        ):
            self._give_back(kept)

    def _is_slow(self, now: float) -> bool:
        return self._current is not None and self._pace.is_held_up(
            now - self._current.began_at, others_have_work=self._has_backlog
        )

    def _give_back(self, kept: int) -> None:
        """Drop all but the first `kept` of the fetched runs.

        The server takes back whatever an exchange lists neither as held nor as reported.
        """
        while len(self._fetched) > kept:
            self._fetched.pop()
        self._hurry()  # Other runners may be idle.

    def _hurry(self) -> None:
        self._exchanger.has_news, self._exchanger.sent_at = True, -math.inf

    def _leave(self) -> None:
        if not self._is_leaving or self._fetched:
            self._is_leaving = True
            self._give_back(0)

    def _start_next(self) -> None:
        while self._fetched and not (self._current or self._exchanger.is_full):
            # A run that was submitted after a failed import gets a new try, since the cause may be mended.
            if self._import_error and self._fetched[0]["submittedAt"] < self._import_tried_at:
                self._report(self._fetched.popleft(), 0, {"error": self._import_error})
                continue
            self._import_error, self._child = None, self._child or Child()
            if not self._child.is_ready:
                return
            self._current = Execution(self._fetched.popleft(), self._exchanger)
            self._child.send(self._current.run)

    def _exchange_if_due(self) -> None:
        exchanger, now = self._exchanger, time.monotonic()
        call, is_idle = exchanger.call, not (self._current or self._fetched)
        if (call and not call.request["wait"]) or now < exchanger.resume_at:
            return
        ahead, is_importing = self._pace.ahead, self._child is not None and not self._child.is_ready
        may_take = not (self._is_leaving or is_importing or self._is_slow(now))
        take = max(int(is_idle), ahead - len(self._fetched)) if may_take else 0
        is_running_low = take > 0 and (is_idle or len(self._fetched) <= self._low_mark)
        is_due = now >= exchanger.sent_at + QUIET_SECONDS or is_idle or exchanger.is_full
        if (is_running_low and not (call and call.request["take"])) or (
            is_due and (exchanger.has_news or not call)
        ):
            if is_idle:  # The reply confirms the reports, so it should not be long in coming.
                wait = 0 if self._is_leaving else 1 if exchanger.owes_server else WAIT_SECONDS
            else:  # A request that waits is answered as soon as one of our runs is cancelled.
                wait = 0 if take or exchanger.has_news else WAIT_SECONDS
            held = [self._current.run, *self._fetched] if self._current else self._fetched
            exchanger.send(
                holding=[run["id"] for run in held],
                take=take,
                wait=wait,
                leaving=self._is_leaving,
                stopping=[self._current.run["id"]] if self._current and self._current.kill_at else [],
                stack=self._stack,
            )
            self._stack = None

    def _await_news(self) -> None:
        child, exchanger = self._child, self._exchanger
        pipes = [self._wake_ups]
        if child:  # While the server is behind, the child's output waits in its pipe.
            pipes += [child.answers] if exchanger.is_full and self._current else [child.answers, child.output]
        is_at_rest = exchanger.call and not (self._current or self._fetched or (child and not child.is_ready))
        ready = select.select(pipes, [], [], None if is_at_rest else TICK_SECONDS)[0]
        is_woken = self._wake_ups in ready
        if is_woken:
            os.read(self._wake_ups, 4096)
            if child:
                child.reap()
        if child and (len(ready) > is_woken or child.exit_code is not None):
            # The answers are read first. All that the child wrote before them is then in the other pipe.
            answers = child.read_answers()
            self._take_output(child.read_output())
            for answer in answers:
                self._handle_answer(child, *answer)
            if child is self._child and child.exit_code is not None:
                self._handle_death(child)
        if is_woken and (reply := exchanger.receive()) is not None:
            self._handle_reply(reply)

    def _take_output(self, output: bytes) -> None:
        if output and self._current:
            self._current.write(output)
        elif output:  # What is printed on import, or between runs, goes to the runner's own log.
            self._last_output = (self._last_output + output)[-LAST_OUTPUT_BYTES:]
            sys.stdout.buffer.write(output)
            sys.stdout.flush()

    def _handle_answer(self, child: Child, kind: str, value: Any) -> None:
        current = self._current
        if kind == messages.READY:
            child.is_ready = True
        elif kind == messages.CODE:
            child.code = value
        elif kind == messages.FAILED:
            self._fail_import(value)
        elif current is None:
            child.ready_by = time.time() + self._import_seconds
        elif kind in (messages.PREPARING, messages.PREPARED):
            if not (current.is_overdue or current.kill_at):
                current.allow(
                    PREPARE_SECONDS if kind == messages.PREPARING else current.run.get("deadlineSeconds")
                )
        elif current.kill_at:  # Whatever it returns now may be only the answer to our signal.
            self._interrupt()
        elif kind == messages.STALE:
            print("The code has changed, and is imported again.")
            self._current = None
            self._fetched.appendleft(current.run)
            self._end_child(gently=True)
        elif current.is_overdue:
            self._handle_death(child)
        else:
            self._finish({**value, "code": child.code} if child.code else value)
            child.runs_done += 1
            if child.runs_done >= self._max_runs:
                self._replace_child(gently=True)

    def _handle_death(self, child: Child) -> None:
        current, error = self._current, child.cause_of_death()
        if not child.is_ready:
            self._fail_import(error)
        elif current is None:  # The next run starts a new child, so one that keeps dying causes no loop.
            self._end_child(gently=False)
        elif current.kill_at or (self._interrupt_at < math.inf and not current.is_overdue):
            self._interrupt()  # A machine that shuts down signals all of its processes.
        else:
            self._replace_child(gently=False)
            error = {"cause": "", "kind": "deadline"} if current.is_overdue else error
            self._finish({"error": error, "peakMemoryBytes": child.peak_bytes, "code": child.code})

    def _handle_reply(self, reply: dict[str, Any]) -> None:
        now, wall_time = time.monotonic(), time.time()
        if not (self._current or self._fetched):
            if now > self._free_since + MAX_SLOW_SECONDS:
                self._pace.forget()
            if reply["runs"]:
                self._free_since = now
        for run in reply["runs"]:
            run["fetchedAt"], run["submittedAt"] = now, wall_time - run["age"]
        self._fetched += reply["runs"]
        self._has_backlog = reply["more"] if reply["runs"] else self._has_backlog
        self._low_mark = len(self._fetched) // 2 if reply["runs"] and reply["more"] else -1
        if stop := set(reply["stop"]):
            self._fetched = deque(run for run in self._fetched if run["id"] not in stop)
            self._exchanger.has_news = True
            if self._current and self._current.run["id"] in stop:
                self._stop_current(reply.get("graceSeconds", {}).get(self._current.run["id"]))
        if run_id := reply.get("stackOf"):
            current, child = self._current, self._child
            self._stack = child.read_stack() if child and current and current.run["id"] == run_id else ""
            self._hurry()
        if reply["exit"] or self._is_leaving:
            self._leave()

    def _finish(self, outcome: dict[str, Any]) -> None:
        current, self._current = self._current, None
        assert current
        current.close()
        self._report(current.run, time.monotonic() - current.began_at, outcome)

    def _report(self, run: dict[str, Any], seconds: float, outcome: dict[str, Any]) -> None:
        size = len(outcome.get("result") or repr(outcome.get("error")))
        self._exchanger.add_report(
            {"id": run["id"], "attempt": run["attempt"], "seconds": seconds, **outcome}, size
        )
        now = time.monotonic()
        self._pace.note(now - self._free_since)  # This includes any time that a new child took to start.
        self._free_since = now

    def _stop_current(self, grace: float | None) -> None:
        if not (grace and self._current and self._child):
            self._interrupt()
        elif not self._current.kill_at:
            self._current.kill_at = time.monotonic() + grace
            self._current.allow(None)
            self._child.signal(signal.SIGTERM)
            self._hurry()

    def _interrupt(self) -> None:
        """Stop the current run without a report. The server has cancelled it, or takes it back."""
        self._replace_child(gently=False)
        if self._current:
            self._current.close()
        self._current, self._exchanger.has_news = None, True

    def _fail_import(self, error: dict[str, Any]) -> None:
        assert self._child
        self._import_tried_at = self._child.began_at
        self._end_child(gently=False)
        details = error.get("details") or self._last_output.decode(errors="replace")
        is_whole = error.get("kind") == "import-error"
        cause = error["cause"] if is_whole else f"{self._function} cannot be imported: {error['cause']}"
        self._import_error = {"cause": cause, "details": details, "kind": error.get("kind", "import-error")}
        print(error.get("details") or cause, file=sys.stderr)

    def _replace_child(self, *, gently: bool) -> None:
        self._end_child(gently=gently)
        self._child, self._last_output = None if self._is_leaving else Child(), b""

    def _end_child(self, *, gently: bool) -> None:
        child, self._child = self._child, None
        if child:
            self._take_output(child.end(gently=gently and child.is_ready))


def main() -> None:
    try:
        Supervisor().run()
    except Refused as refusal:
        sys.exit(str(refusal))
