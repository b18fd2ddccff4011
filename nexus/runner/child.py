"""The process that imports the function, and calls it for one run after another."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import CoroutineType
from typing import Any

from . import bundle, client, current, errors, identity, messages, variables
from .code.loading import Loader, import_function
from .data import files
from .data.outputs import Outputs
from .data.results import JSON_TYPE, as_json
from .edits import Edits
from .usage import Meter

MAX_INLINE_BYTES = 32 << 10  # A larger result is sent to the server by itself, and not in a report.

# The function must not see the runner's own values of these variables.
_OF_RUNNER = (
    bundle.VARIABLE, "NEXUS_WORK_URL", "NEXUS_RUN_ID", "NEXUS_ATTEMPT", "NEXUS_TOKEN", "NEXUS_PAYLOAD_URL",
    "NEXUS_RESULT_URL", "NEXUS_FILES_URL", "NEXUS_CHECKPOINT_URL", "NEXUS_REPORT_URL",
    "NEXUS__CLIENT__RECEIVER", "NEXUS__CLIENT__SCHEDULER_ACCESS_TOKEN", "NEXUS__RECEIVER_URL",
    "NEXUS__SCHEDULER_URL",
)  # fmt: skip
# Few runs have these variables, so they are changed only for such a run and the one after it.
_OF_SOME_RUNS = (
    "NEXUS_AFTER_URL",
    "NEXUS__PARENT_REQUEST_ID",
    "NEXUS__PARENT_ALGORITHM_NAME",
    "NEXUS_SCHEDULED_TIME",
)
_parsed = lru_cache(maxsize=8)(json.loads)


def main() -> None:
    runs, answers, stacks = map(int, sys.argv[2:])
    with os.fdopen(runs, "rb") as reader, os.fdopen(answers, "wb") as writer:
        executor = _Executor(writer)
        try:
            _enter_environment()
            executor.answer(messages.PREPARED)
            _prepare_process(runs, answers, stacks)
            executor.load()
        except BaseException as error:
            return executor.answer(
                messages.FAILED, errors.import_failure(os.environ["NEXUS_FUNCTION"], error)
            )
        executor.answer(messages.READY)
        while header := reader.read(messages.HEADER_BYTES):
            if not executor.execute(messages.decode(reader.read(messages.length_of(header)))):
                return executor.answer(messages.STALE)
    return None


class _Executor:
    def __init__(self, answers: Any) -> None:
        self._answers = answers
        self._own_id = os.getpid()
        self._run_files = os.path.join(os.environ[variables.SCRATCH_FOLDER], variables.RUN_FILES)
        self._has_rare_variables = False
        self._loader = Loader() if variables.SHIPS_CODE in os.environ else None
        self._edits = Edits()
        self._meter = Meter()

    def answer(self, kind: str, value: object = None) -> None:
        if os.getpid() != self._own_id:  # The function has forked, and the copy has come back here too.
            os._exit(0)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        self._answers.write(messages.encode((kind, value)))
        self._answers.flush()

    def load(self) -> None:
        """Import the template's own function, unless each run brings its code."""
        self._environment = identity.Environment()
        if not self._loader:
            # A cached module is known by its file's size and second, which a quick edit can leave unchanged.
            sys.dont_write_bytecode = True
            began_at = time.time()
            with self._edits.watching_reads():
                self._function = import_function(os.environ["NEXUS_FUNCTION"])
            self._note_imports(began_at)
            self._environment.note_import()
        self._working_folder = os.getcwd()
        self._meter.take()

    def execute(self, run: dict[str, Any]) -> bool:
        """Return False if the run needs a new process."""
        if self._loader:
            run["code"] = _parsed(run["code"])
        if self._edits.is_stale_for(run["submittedAt"]) or (
            self._loader and not self._loader.can_load(run["code"])
        ):
            return False
        began_at = time.time()
        self._enter(run)
        report = self._outcome_of(run, began_at)
        current.flush_reports()
        self._tidy(began_at)
        report["cpuSeconds"], report["peakMemoryBytes"] = self._meter.take()
        self.answer(messages.DONE, report)
        return True

    def _tidy(self, began_at: float) -> None:
        """Leave nothing of the run that could end up in the next one's result."""
        self._environment.restore()
        if self._loader:
            self._loader.tidy()
        else:
            self._note_imports(began_at)
        os.chdir(self._working_folder)
        if close_figures := getattr(sys.modules.get("matplotlib.pyplot"), "close", None):
            close_figures("all")
        if os.access(self._run_files, os.F_OK):
            import shutil

            shutil.rmtree(self._run_files, ignore_errors=True)

    def _outcome_of(self, run: dict[str, Any], began_at: float) -> dict[str, Any]:
        try:
            function = self._shipped_function(run) if self._loader else self._function
            if isinstance(function, dict):
                return {"error": function}
            value = function(**self._parameters_of(run))
            if isinstance(value, CoroutineType):
                import asyncio

                value = asyncio.run(value)
        except BaseException as error:
            described = errors.described(error)
            with suppress(Exception):
                if not hasattr(error, "is_reported"):
                    print(described["details"], file=sys.stderr)
            return {"error": described}
        if os.getpid() != self._own_id:
            os._exit(0)
        try:
            if isinstance(value, (bytes, bytearray, memoryview)):
                current.current_run().set_result(value)
            elif len(text := as_json(value, Outputs(began_at).reference_to)) > MAX_INLINE_BYTES:
                current.current_run().put_result(text.encode(), JSON_TYPE)
            else:
                return {"result": text}
        except Exception as error:
            return {"error": {"cause": errors.shortened(f"Its result cannot be stored: {error}")}}
        return {}

    def _shipped_function(self, run: dict[str, Any]) -> Callable[..., object] | dict[str, Any]:
        """Return the run's function, or the error of its import."""
        assert self._loader
        if (known := self._loader.known(run["code"], run["submittedAt"])) is None:
            self.answer(messages.PREPARING)
            known = self._loader.load(run["code"])
            self._environment.note_import()
            self._working_folder = os.getcwd()
            self._meter.take()
            self.answer(messages.PREPARED)
        return known

    def _parameters_of(self, run: dict[str, Any]) -> dict[str, Any]:
        if "payload" in run and files.KEY not in run["payload"]:
            return current.parse_parameters(run["payload"])
        self.answer(messages.PREPARING)
        found = (
            current.parse_parameters(run["payload"])
            if "payload" in run
            else current.current_run().parameters()
        )
        self.answer(messages.PREPARED)
        return found

    def _note_imports(self, since: float) -> None:
        if self._edits.watch_new_modules(since) and variables.SHARED_FOLDER in os.environ:
            from .code.versions import version_of

            self.answer(messages.CODE, version_of(os.environ[variables.SHARED_FOLDER], self._edits.files))

    def _enter(self, run: dict[str, Any]) -> None:
        address = self._environment.announce(run["token"])
        had_any = self._has_rare_variables
        self._has_rare_variables = "hasInputs" in run or "parent" in run or "scheduledTime" in run
        if had_any or self._has_rare_variables:
            values = (
                run.get("hasInputs") and f"{address}/after",
                run.get("parent"),
                run.get("parentAlgorithm"),
                run.get("scheduledTime"),
            )
            for name, value in zip(_OF_SOME_RUNS, values):
                if value:
                    identity.set_variable(name, value)
                else:
                    os.environ.pop(name, None)


def _enter_environment() -> None:
    """If there are requirements, start again under the Python that has them."""
    if variables.REQUIREMENTS in os.environ:
        from .code.environment import activate

        os.execv(python := activate(), [python, *bundle.arguments(*sys.argv[1:])])


def _prepare_process(runs: int, answers: int, stacks: int) -> None:
    del sys.argv[1:]
    for pipe in (runs, answers, stacks):
        os.set_inheritable(pipe, False)
    for name in (*_OF_RUNNER, *_OF_SOME_RUNS):
        os.environ.pop(name, None)
    faulthandler.register(signal.SIGURG, stacks)  # Its handler runs even while a library holds the GIL.
    # When memory runs out, the kernel is to kill this process and not the supervisor.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    if variables.SHIPS_CODE not in os.environ:
        sys.path.insert(0, os.getcwd())
    client.offer()
