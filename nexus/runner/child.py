"""The process that imports the function, and calls it for one run after another."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from types import CoroutineType, ModuleType
from typing import Any

from . import bundle, current, messages
from .edits import Edits
from .results import JSON_TYPE, as_json

MAX_INLINE_BYTES = 32 << 10  # A larger result is sent to the server by itself, and not in a report.
MAX_CAUSE = 2000
MAX_TRACEBACK = 16_000

_OF_RUNNER = (
    bundle.VARIABLE, "NEXUS_WORK_URL", "NEXUS_RUN_ID", "NEXUS_ATTEMPT", "NEXUS_TOKEN", "NEXUS_PAYLOAD_URL",
    "NEXUS_RESULT_URL", "NEXUS__CLIENT__RECEIVER", "NEXUS__CLIENT__SCHEDULER_ACCESS_TOKEN",
    "NEXUS__RECEIVER_URL", "NEXUS__SCHEDULER_URL",
)  # fmt: skip
_OF_SOME_RUNS = ("NEXUS_AFTER_URL", "NEXUS__PARENT_REQUEST_ID", "NEXUS__PARENT_ALGORITHM_NAME")


def main() -> None:
    pipes = list(map(int, sys.argv[2:]))
    del sys.argv[1:]
    for pipe in pipes:
        os.set_inheritable(pipe, False)
    _prepare_process()
    own_id = os.getpid()
    with os.fdopen(pipes[0], "rb") as orders, os.fdopen(pipes[1], "wb") as answers:

        def answer(kind: str, value: object = None) -> None:
            if os.getpid() != own_id:  # The function has forked, and the copy has come back here too.
                os._exit(0)
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    stream.flush()
            answers.write(messages.encode((kind, value)))
            answers.flush()

        edits, began_at, environment = Edits(), time.time(), _Environment()
        try:
            with edits.watching_reads():
                function = _import(os.environ["NEXUS_FUNCTION"])
        except BaseException as error:
            return answer(messages.FAILED, _described(error))
        edits.watch_new_modules(began_at)
        answer(messages.READY)
        while header := orders.read(messages.HEADER_BYTES):
            run = messages.decode(orders.read(messages.length_of(header)))
            if edits.precede(run["submittedAt"]):
                return answer(messages.STALE)
            began_at = time.time()
            environment.enter(run)
            answer(*_execute(function, run))
            edits.watch_new_modules(began_at)
    return None


class _Environment:
    """Gives each run the variables that it would have had as a Job."""

    def __init__(self) -> None:
        self._url = os.environ["NEXUS_URL"]
        self._has_rare_variables = False

    def enter(self, run: dict[str, Any]) -> None:
        environ, address = os.environ, f"{self._url}/attempts/{run['token']}"
        environ["NEXUS_RUN_ID"] = run["id"]
        environ["NEXUS_ATTEMPT"] = str(run["attempt"])
        environ["NEXUS_TOKEN"] = run["token"]
        environ["NEXUS_PAYLOAD_URL"] = f"{address}/payload"
        environ["NEXUS_RESULT_URL"] = f"{address}/result"
        had_any, self._has_rare_variables = self._has_rare_variables, "hasInputs" in run or "parent" in run
        if had_any or self._has_rare_variables:
            values = (
                run.get("hasInputs") and f"{address}/after",
                run.get("parent"),
                run.get("parentAlgorithm"),
            )
            for name, value in zip(_OF_SOME_RUNS, values):
                environ.pop(name, None)
                if value:
                    environ[name] = value


def _prepare_process() -> None:
    for name in _OF_RUNNER:
        os.environ.pop(name, None)
    # When memory runs out, the kernel is to kill this process and not the supervisor.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    # A cached module is known by its file's size and second, which a quick edit can leave unchanged.
    sys.dont_write_bytecode = True
    sys.path.insert(0, os.getcwd())
    installed = importlib.util.find_spec("nexus")
    if not (installed and installed.origin):
        package = sys.modules["nexus"] = ModuleType("nexus")
        package.client = sys.modules["nexus.client"] = current  # type: ignore[attr-defined]


def _import(name: str) -> Callable[..., object]:
    module, _, path = name.partition(":")
    function = reduce(getattr, path.split("."), importlib.import_module(module))
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}, and not a function")
    return function


def _execute(function: Callable[..., object], run: dict[str, Any]) -> tuple[str, object]:
    try:
        parameters = json.loads(run["payload"]) if "payload" in run else current.current_run().parameters()
        value = function(**parameters)
        if isinstance(value, CoroutineType):
            import asyncio

            value = asyncio.run(value)
    except BaseException as error:
        described = _described(error)
        with suppress(Exception):
            print(described["details"], file=sys.stderr)
        return messages.FAILED, described
    try:
        if isinstance(value, (bytes, bytearray, memoryview)):
            current.current_run().set_result(value)
        elif len(text := as_json(value)) > MAX_INLINE_BYTES:
            current.put_result(text.encode(), JSON_TYPE)
        else:
            return messages.RETURNED, text
    except Exception as error:
        return messages.FAILED, {"cause": _valid(f"Its result cannot be stored: {error}")[:MAX_CAUSE]}
    return messages.RETURNED, None


def _described(error: BaseException) -> dict[str, object]:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith((bundle.PACKAGE, "importlib")):
        frames = frames.tb_next
    details = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    # The lines that point into a file with a syntax error are indented.
    lines = traceback.format_exception_only(type(error), error)
    cause = next((line for line in lines if not line.startswith(" ")), lines[-1]).strip()
    described: dict[str, object] = {"details": _valid(details[-MAX_TRACEBACK:])}
    if isinstance(error, SystemExit) and not isinstance(error.code, str):
        described["exitCode"] = code = (
            error.code % 256 if isinstance(error.code, int) else int(bool(error.code))
        )
        cause = f"The function exited with code {code} instead of returning."
    return {**described, "cause": _valid(cause[:MAX_CAUSE])}


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
