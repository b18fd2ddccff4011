"""All that an algorithm needs in order to talk to Nexus: a few variables and plain HTTP."""

import json
import os
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

BAD_INPUT = 2  # The templates list this exit code as fatal, so that it is not retried.
PATIENCE_SECONDS = 120


def call(method: str, url: str, body: Any = None) -> Any:
    """Send and receive JSON, waiting out a restart of the server."""
    data = None if body is None else json.dumps(body, indent=1, ensure_ascii=False).encode() + b"\n"
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    give_up = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            with urllib.request.urlopen(request, timeout=90) as response:
                return json.load(response)
        except OSError as error:
            if isinstance(error, urllib.error.HTTPError) and error.code < 500:
                raise ValueError(error.read().decode()) from None
            if time.monotonic() > give_up:
                raise
            time.sleep(1)


def run(algorithm: Callable[[dict[str, Any]], Any]) -> None:
    """Fetch the parameters, call the algorithm and return its result."""
    try:
        result = algorithm(call("GET", os.environ["NEXUS_PAYLOAD_URL"]))
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(BAD_INPUT)
    call("PUT", os.environ["NEXUS_RESULT_URL"], result)
