"""What an algorithm uses to read its own run's input, and to report on it.

Most runs make no call, and importing HTTP doubles the time to start a process. So that is imported late.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from . import identity, usage
from .data import files
from .data.outputs import Outputs, upload
from .data.results import BYTES_TYPE, JSON_TYPE, as_json
from .variables import RUN_FILES, attempt_url

if TYPE_CHECKING:
    from datetime import datetime

BYTES_CHECKPOINT = "checkpoint.bytes"

# A runner sends the last reports of each run, so an installed copy of this module must use the runner's.
_REPORTING = f"{'nexus_runner' if 'nexus_runner' in sys.modules else __package__}.reporting"


class CurrentRun:
    def __init__(self, run_id: str, attempt: int) -> None:
        self.id = run_id
        self.attempt = attempt

    @property
    def scheduled_time(self) -> datetime | None:
        """Return the time of the run's tick in its schedule's zone, or None if it has no schedule."""
        from datetime import datetime

        text = os.environ.get("NEXUS_SCHEDULED_TIME")
        return datetime.fromisoformat(text) if text else None

    def parameters(self) -> dict[str, Any]:
        """Return the run's parameters, with each file as a `Path`."""
        return parse_parameters(self._call("GET", os.environ["NEXUS_PAYLOAD_URL"]).decode())

    def inputs(self) -> Sequence[Any]:
        """Return the results of the runs and sweeps that this run came `after`, in the order given.

        A sweep gives the results of its rows that succeeded, which are read as they are needed.
        """
        if not os.environ.get("NEXUS_AFTER_URL"):
            return []
        from .data.inputs import Inputs

        return found if (found := Inputs()).has_sweep else list(found)

    def set_result(self, result: object) -> None:
        """Store the result, which completes the run. Bytes are stored as they are, and all else as JSON."""
        if isinstance(result, (bytes, bytearray, memoryview)):
            self.put_result(bytes(result), BYTES_TYPE)
        else:
            self.put_result(self._encode(result), JSON_TYPE)

    def put_result(self, body: bytes, content_type: str) -> None:
        flush_reports()
        seconds, *peaks = usage.so_far()
        # A runner measures each run by itself.
        query = f"?cpuSeconds={seconds:.3f}&peakMemoryBytes={max(peaks)}" * (
            "NEXUS_FUNCTION" not in os.environ
        )
        self._call("PUT", os.environ["NEXUS_RESULT_URL"] + query, body, content_type)

    def report(self, **values: object) -> None:
        """Record progress and metrics. `progress` is the share of the work that is done, from 0 to 1."""
        importlib.import_module(_REPORTING).add(values)

    def fail(self, cause: object) -> NoReturn:
        """End the run as FAILED with this cause, without a retry, and stop the algorithm."""
        flush_reports()
        route = f"algorithm/v1/complete/{os.environ['NEXUS__ALGORITHM_NAME']}/requests/{self.id}"
        text = (
            str(cause).replace("\0", "").encode(errors="replace").decode() or "The algorithm gave no cause."
        )
        self._call("POST", f"{attempt_url()}/{route}", json.dumps({"errorCause": text}).encode())
        raise Failed(1)

    def save_checkpoint(self, state: bytes | str | os.PathLike[str]) -> None:
        """Store bytes, or the file at a path, in place of the last checkpoint."""
        from urllib.parse import quote

        if isinstance(state, (bytes, bytearray, memoryview)):
            self._call("PUT", f"{attempt_url()}/checkpoint", bytes(state), BYTES_TYPE)
        else:
            path = os.fspath(state)
            upload(f"checkpoint?name={quote(os.path.basename(path))}&sha256={files.sha256_of(path)}", path)

    def load_checkpoint(self) -> Any:
        """Return the latest checkpoint as it was saved, as bytes or as a `Path`, or None if there is none."""
        from .data import cache
        from .data.inputs import stored_file

        for each in json.loads(self._call("GET", f"{attempt_url()}/files"))["items"]:
            if each["kind"] == "checkpoint":
                file = stored_file(each["sha256"], each["name"])
                if file.name == BYTES_CHECKPOINT:
                    return file.read_bytes()
                return file.download(cache.scratch(f"{RUN_FILES}/checkpoint"))
        return None

    def _encode(self, result: object) -> bytes:
        return as_json(result, Outputs().reference_to).encode()

    def _call(self, method: str, url: str, body: bytes | None = None, content_type: str = JSON_TYPE) -> bytes:
        from .calls import call_patiently

        return call_patiently(method, url, body, content_type)[0]


class Failed(SystemExit):
    """Ends an algorithm that has reported its own failure, so no traceback is printed."""

    is_reported = True


def current_run() -> CurrentRun:
    identity.refresh()
    if "NEXUS_RUN_ID" not in os.environ:
        raise RuntimeError("There is no current run outside the function.")
    return CurrentRun(os.environ["NEXUS_RUN_ID"], int(os.environ["NEXUS_ATTEMPT"]))


def parse_parameters(text: str) -> dict[str, Any]:
    parameters: dict[str, Any] = files.loads(text, _fetched_path)
    return parameters


def flush_reports() -> None:
    if reporting := sys.modules.get(_REPORTING):
        reporting.flush()


def _fetched_path(sha256: str, name: str) -> object:
    from .data.inputs import fetched_path

    return fetched_path(sha256, name)
