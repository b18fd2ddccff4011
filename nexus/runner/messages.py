"""What the supervisor and its child say to each other, over a pair of pipes."""

from __future__ import annotations

import marshal
from typing import Any

HEADER_BYTES = 4

# The child sends one of these, with a value.
READY = "ready"  # It has imported the function.
RETURNED = "returned"  # The value is the result as JSON, or None if the child has stored it by itself.
FAILED = "failed"  # The value is the `error` of a report.
STALE = "stale"  # The code has been edited, so the run needs a new child.


def encode(message: object) -> bytes:
    body = marshal.dumps(message)  # type: ignore[arg-type]
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def length_of(header: bytes) -> int:
    return int.from_bytes(header[:HEADER_BYTES], "big")


def decode(body: bytes) -> Any:
    return marshal.loads(body)
