"""A run's input and result, by the addresses in the environment.

Where Nexus is not installed, the runner offers this module as `nexus.client`, for its `current_run`.
"""

from __future__ import annotations

import json
import os
from typing import Any

from .results import BYTES_TYPE, JSON_TYPE, as_json, value_of


class CurrentRun:
    def __init__(self, run_id: str, attempt: int) -> None:
        self.id = run_id
        self.attempt = attempt

    def parameters(self) -> Any:
        return json.loads(_call("GET", os.environ["NEXUS_PAYLOAD_URL"])[0])

    def inputs(self) -> list[Any]:
        if not (address := os.environ.get("NEXUS_AFTER_URL")):
            return []
        return [
            value_of(*_call("GET", each["resultUri"])) if each["resultStored"] else each["resultUri"]
            for each in json.loads(_call("GET", address)[0])
        ]

    def set_result(self, result: object) -> None:
        if isinstance(result, (bytes, bytearray, memoryview)):
            put_result(bytes(result), BYTES_TYPE)
        else:
            put_result(as_json(result).encode(), JSON_TYPE)


def current_run() -> CurrentRun:
    if "NEXUS_RUN_ID" not in os.environ:
        raise RuntimeError("There is no current run outside the function.")
    return CurrentRun(os.environ["NEXUS_RUN_ID"], int(os.environ["NEXUS_ATTEMPT"]))


def put_result(body: bytes, content_type: str) -> None:
    _call("PUT", os.environ["NEXUS_RESULT_URL"], body, content_type)


def _call(
    method: str, url: str, body: bytes | None = None, content_type: str = JSON_TYPE
) -> tuple[bytes, str]:
    from .calls import call_patiently  # Most runs make no call, and HTTP doubles the time to start a process.

    return call_patiently(method, url, body, content_type)
