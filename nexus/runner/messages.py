"""What the supervisor and its child say to each other, over a pair of pipes."""

from __future__ import annotations

import marshal
from typing import Any

HEADER_BYTES = 4

# The child sends one of these, with a value.
PREPARING = "preparing"  # It is fetching what a run needs, which does not count against the deadline.
PREPARED = "prepared"
CODE = "code"  # The value says which version of the template's own files it has imported.
READY = "ready"  # It has imported the function.
DONE = "done"  # The value has the fields of the run's report.
FAILED = "failed"  # It cannot execute any run. The value is the `error` of a report.
STALE = "stale"  # The run needs other code than was imported, and so a new child.


def encode(message: object) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def length_of(header: bytes) -> int:
    return int.from_bytes(header[:HEADER_BYTES], "big")


def decode(body: bytes) -> Any:
    return marshal.loads(body)
