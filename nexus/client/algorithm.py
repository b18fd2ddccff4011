"""What an algorithm uses to read its own run's input and report its result."""

import os
from contextlib import closing
from typing import Any

import httpx2

from nexus.client import plans
from nexus.client.transport import Call, Transport
from nexus.client.values import plain
from nexus.errors import NexusError
from nexus.runner.results import BYTES_TYPE


class CurrentRun:
    def __init__(self, run_id: str, attempt: int) -> None:
        self.id = run_id
        self.attempt = attempt

    def parameters(self) -> dict[str, Any]:
        return plans.read(_send(Call("GET", os.environ["NEXUS_PAYLOAD_URL"])), dict[str, Any])

    def inputs(self) -> list[Any]:
        """Return the results of the runs that this run came `after`.

        They are in the order given, and decoded as by `Run.result`.
        """
        if not (address := os.environ.get("NEXUS_AFTER_URL")):
            return []
        with closing(Transport(token="")) as transport:
            return [
                plans.value_of(transport.send(Call("GET", each["resultUri"])))
                if each["resultStored"]
                else each["resultUri"]
                for each in plans.read(transport.send(Call("GET", address)), list[dict[str, Any]])
            ]

    def set_result(self, result: object) -> None:
        """Store the result, which completes the run.

        Bytes are stored as they are, and anything else as JSON.
        """
        if isinstance(result, bytes | bytearray | memoryview):
            body, content_type = bytes(result), BYTES_TYPE
        else:
            body, content_type = plans.encode(plain(result, "result")), "application/json"
        _send(Call("PUT", os.environ["NEXUS_RESULT_URL"], body=body, headers={"Content-Type": content_type}))


def current_run() -> CurrentRun:
    if "NEXUS_RUN_ID" not in os.environ:
        raise NexusError("NEXUS_RUN_ID is not set, so this process was not started by Nexus.")
    return CurrentRun(os.environ["NEXUS_RUN_ID"], int(os.environ["NEXUS_ATTEMPT"]))


def _send(call: Call) -> httpx2.Response:
    with closing(Transport(token="")) as transport:  # The addresses are signed, so they need no token.
        return transport.send(call)
