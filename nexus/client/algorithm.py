"""What an algorithm uses to read its own run's input and report on it, where Nexus is installed."""

import os
from contextlib import closing

from nexus.client import plans
from nexus.client.transport import Call, Transport
from nexus.client.values import plain
from nexus.errors import NexusError
from nexus.runner import current, identity
from nexus.runner.data.outputs import Outputs
from nexus.runner.data.results import JSON_TYPE


class CurrentRun(current.CurrentRun):
    """The current run. It takes every value that `Client.submit` takes, and raises the client's errors."""

    def _encode(self, result: object) -> bytes:
        return plans.encode(plain(result, "result", Outputs().reference_to))

    def _call(self, method: str, url: str, body: bytes | None = None, content_type: str = JSON_TYPE) -> bytes:
        with closing(Transport(token="")) as transport:  # The addresses are signed, so they need no token.
            return transport.send(
                Call(method, url, body=body, headers={"Content-Type": content_type})
            ).content


def current_run() -> CurrentRun:
    identity.refresh()
    if "NEXUS_RUN_ID" not in os.environ:
        raise NexusError("NEXUS_RUN_ID is not set, so this process was not started by Nexus.")
    return CurrentRun(os.environ["NEXUS_RUN_ID"], int(os.environ["NEXUS_ATTEMPT"]))
