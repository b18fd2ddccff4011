"""Idempotency keys for submissions whose caller gave none.

Inside an algorithm, a key is made of the run's id, the request, and how often that request has been made.
So an algorithm that is started again gets the runs that it submitted before, and one that makes the same
request twice gets two runs.
"""

import hashlib
import os
import socket
import tempfile
import threading
import uuid
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from nexus.runner.data import cache
from nexus.runner.variables import RUN_FILES, SCRATCH_FOLDER

_lock = threading.Lock()
_times_asked: Counter[bytes] = Counter()
_bytes_counted: Counter[Path] = Counter()
_counted_for: list[tuple[str | None, ...]] = []


def is_in_run() -> bool:
    return bool(os.environ.get("NEXUS_RUN_ID"))


def key_for(digest: str) -> str:
    if not is_in_run():
        return str(uuid.uuid4())
    with _lock:
        _forget_earlier_runs()
        _times_asked.update(_new_requests(digest.encode()))
        return f"{os.environ['NEXUS_RUN_ID']}/{digest}/{_times_asked[digest.encode()]}"


def digest_of(fields: dict[str, Any], rows: Iterable[bytes] = ()) -> str:
    """Return a digest of the request.

    The start time is left out, because it is usually computed from the clock.
    """
    lasting = {name: value for name, value in fields.items() if name not in ("notBefore", "notBeforeVaries")}
    digest = hashlib.blake2b(msgspec.json.encode(lasting), digest_size=16)
    for row in rows:
        digest.update(b"\n" + row)
    return digest.hexdigest()


def _forget_earlier_runs() -> None:
    """Reset the counts if this is a new attempt.

    A runner's process executes one attempt after another, and each counts its requests from zero.
    """
    attempt = os.environ.get("NEXUS_RUN_ID"), os.environ.get("NEXUS_ATTEMPT")
    if _counted_for != [attempt]:
        _times_asked.clear()
        _bytes_counted.clear()
        _counted_for[:] = [attempt]


def _new_requests(digest: bytes) -> list[bytes]:
    """Return this request, after those that the algorithm's other processes have made since the last call.

    The processes append to one file, or two workers of a pool that ask for the same would share a run.
    The file is named for the host and the process group, one of which is new at each start of the algorithm.
    Where no file can be written, each process counts by itself.
    """
    with suppress(OSError, KeyError):
        # A scratch folder is emptied after the run. Without one this is a pod, whose files go with it.
        folder = cache.scratch(RUN_FILES) if SCRATCH_FOLDER in os.environ else tempfile.gettempdir()
        start = (os.environ["NEXUS_RUN_ID"], os.environ["NEXUS_ATTEMPT"], socket.gethostname(), os.getpgrp())
        path = Path(folder, "nexus-requests-" + "-".join(map(str, start)))
        with path.open("a+b", buffering=0) as file:
            file.write(digest + b"\n")
            counted, _bytes_counted[path] = _bytes_counted[path], file.tell()
            return os.pread(file.fileno(), _bytes_counted[path] - counted, counted).split()
    return [digest]
