"""Gives each run on a runner the variables that it would have had as a Job.

Libraries such as joblib keep their worker processes from one run to the next, with the variables of the run
that started them. So the current attempt's address is also kept in a file, where those processes find it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial

from .variables import SCRATCH_FOLDER

TOKEN_FILE = "NEXUS_TOKEN_FILE"
VARIABLE_BYTES = 4096

_ENVIRON = os.environ
_VALUES: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]
_ROUTES = {
    "NEXUS_PAYLOAD_URL": b"/payload",
    "NEXUS_RESULT_URL": b"/result",
    "NEXUS_FILES_URL": b"/files",
    "NEXUS_CHECKPOINT_URL": b"/checkpoint",
    "NEXUS_REPORT_URL": b"/reports",
}


class Environment:
    """The variables of the process that executes the runs."""

    def __init__(self) -> None:
        self._url = os.environ["NEXUS_URL"]
        os.makedirs(folder := os.environ[SCRATCH_FOLDER], exist_ok=True)
        os.environ[TOKEN_FILE] = path = os.path.join(folder, "token")
        self._token_file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._kept = dict(_VALUES)

    def announce(self, token: str) -> str:
        """Give the variables the values of this attempt, and return its address."""
        address = f"{self._url}/attempts/{token}"
        os.pwrite(self._token_file, (encoded := address.encode()) + b"\n", 0)
        _adopt(encoded)
        return address

    def note_import(self) -> None:
        """Keep what an import has done to the variables, since it is done only once."""
        self._kept = {
            name: value
            for name, value in _VALUES.items()
            if name in self._kept or not name.startswith(b"NEXUS_")
        }

    def restore(self) -> None:
        """Put back the variables that a run has deleted, and those of Nexus's that it has changed.

        Other changes stay, because a library that is imported by the first run may rely on them.
        """
        os.environ = _ENVIRON  # noqa: B003
        if not self._kept.items() <= _VALUES.items():
            for name, value in self._kept.items():
                if name in _VALUES and not name.startswith(b"NEXUS_"):
                    self._kept[name] = _VALUES[name]
                elif _VALUES.get(name) != value:
                    os.environb[name] = value


def refresh() -> None:
    """Adopt the current attempt, if this process was started by an earlier one."""
    if path := os.environ.get(TOKEN_FILE):
        with open(path, "rb") as file:
            address = file.readline().strip()
        if address and address + b"/result" != _VALUES.get(b"NEXUS_RESULT_URL"):
            _adopt(address)


def set_variable(name: str, value: str) -> None:
    """Set a variable that changes with every run."""
    _setter_of(name)(os.fsencode(value))


def _adopt(address: bytes) -> None:
    _, _, run_id, attempt, _ = (token := address.rpartition(b"/")[2]).split(b".")
    _setter_of("NEXUS_RUN_ID")(run_id)
    _setter_of("NEXUS_ATTEMPT")(attempt)
    _setter_of("NEXUS_TOKEN")(token)
    for name, route in _ROUTES.items():
        _setter_of(name)(address + route)


@cache
def _setter_of(name: str) -> Callable[[bytes], None]:
    """Return a function that sets the variable in one piece of memory, which it uses again each time.

    `os.environ` calls `setenv`, and glibc never frees a value of that. A runner would grow by 1 kB a run.
    """
    key = name.encode()
    try:
        import ctypes

        malloc, putenv = (libc := ctypes.CDLL(None)).malloc, libc.putenv
    except (ImportError, OSError, AttributeError):
        # Python can be built without libffi, or linked statically.
        return partial(os.environb.__setitem__, key)
    # Python would free its own memory on exit, while exit handlers may still read the environment.
    malloc.restype = ctypes.c_void_p
    entry = (ctypes.c_char * VARIABLE_BYTES).from_address(malloc(VARIABLE_BYTES))

    def set_to(value: bytes) -> None:
        entry.value, _VALUES[key] = b"%s=%s" % (key, value), value
        putenv(entry)

    return set_to
