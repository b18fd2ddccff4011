"""The functions that the tests' runners call. They run under Python 3.9 too, without Nexus installed."""

import ctypes
import dataclasses
import datetime
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from nexus.client import current_run

print("imported")


def _note(name):
    with Path(name).open("a") as file:
        file.write(f"{current_run().id} {os.getpid()}\n")


def echo(**parameters):
    return parameters


def process(**_):
    return os.getpid()


def noted(n, seconds=0):
    _note("executions")
    time.sleep(seconds)
    return n


def chatty(word, lines=1, then_wait_for=None):
    for number in range(lines):
        print(word, number)
    os.write(2, b"by the descriptor\n")
    while then_wait_for and not Path(then_wait_for).exists():
        time.sleep(0.02)
    print("token", os.environ["NEXUS_TOKEN"], end="")


def accident(kind="none", until_attempt=99):
    if current_run().attempt >= until_attempt or kind == "none":
        return "fine"
    print("before the", kind)
    if kind == "segfault":
        ctypes.string_at(0)
    if kind == "greed":
        hoard = [b"x" * (10 << 20) for _ in range(30)]
        return len(hoard)
    if kind == "murder":
        os.kill(os.getppid(), 9)
        time.sleep(60)
    if kind == "hang":
        time.sleep(600)
    if kind.startswith("exit"):
        sys.exit(int(kind[4:]))
    raise KeyError(kind)


def with_helper():
    helper = subprocess.Popen(["sleep", "600"])
    print(os.getpid(), helper.pid)
    helper.wait()


@dataclasses.dataclass
class Point:
    x: int
    day: datetime.date


def value(kind):
    return {
        "none": None,
        "bytes": b"\x00\xff",
        "large": "x" * 100_000,
        "record": Point(1, datetime.date(2027, 1, 31)),
        "set": {1},
        "infinite": float("inf"),
    }[kind]


async def asynchronous(n):
    return n + 1


def about_itself(**_):
    run = current_run()
    return {"id": run.id, "attempt": run.attempt, "parameters": run.parameters(), "inputs": run.inputs()}


def variables(spoil=None):
    """Return the run's id as four readers see it, and two variables that all runs should have."""
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_char_p
    seen = [
        os.environ["NEXUS_RUN_ID"],
        subprocess.check_output(["printenv", "NEXUS_RUN_ID"], text=True).strip(),
        libc.getenv(b"NEXUS_RUN_ID").decode(),
        current_run().id,
        os.environ["NEXUS_URL"],
        os.environ["PATH"],
    ]
    if spoil == "change":
        os.environ.update(NEXUS_RUN_ID="spoilt", NEXUS_URL="spoilt")
    elif spoil == "clear":
        os.environ.clear()
    elif spoil == "replace":
        os.environ = os.environ.copy()  # noqa: B003
    return seen


def python_version():
    return list(sys.version_info[:2])


def resumable():
    run = current_run()
    if saved := run.load_checkpoint():
        return int(saved)

    def save(*_):
        run.save_checkpoint(b"42")
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    print("ready", flush=True)
    time.sleep(600)
    return None
