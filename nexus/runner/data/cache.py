"""Keeps fetched files, so that a runner, or all the Jobs of a local shard, fetch each once."""

from __future__ import annotations

import atexit
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO

from ..variables import CACHE_FOLDER, RUN_FILES, SCRATCH_FOLDER
from .files import path_within, write_whole

MAX_BYTES = 10 << 30
SPARED_SECONDS = 60  # Another process may be about to link a file that was used this recently.
# Cached and shipped files get this time of modification. Any write changes it, however soon it comes.
UNTOUCHED = 10**9


def folder(name: str) -> str:
    """Return a folder whose files outlast the process."""
    return _made(os.environ.get(CACHE_FOLDER) or _temporary(), name)


def scratch(name: str) -> str:
    """Return a folder that no other run writes to while this one is going on."""
    return _made(os.environ.get(SCRATCH_FOLDER) or _temporary(), name)


def path_of(sha256: str, name: str, fetch: Callable[[IO[bytes]], None]) -> str:
    """Return a path to the file, which is fetched if it is not cached.

    The path is a hard link, so it stays good even if the file is dropped from the cache.
    """
    link = path_within(scratch(f"{RUN_FILES}/{sha256[:16]}"), name)
    with locked(sha256[:2]):
        if not is_untouched(link):
            if not is_untouched(kept := os.path.join(folder("files"), sha256)):
                _make_room()
                write_whole(kept, fetch)
                os.chmod(kept, 0o444)
                os.utime(kept, (UNTOUCHED, UNTOUCHED))
            os.makedirs(os.path.dirname(link), exist_ok=True)
            with suppress(FileNotFoundError):
                os.unlink(link)
            os.link(kept, link)
    return link


@contextmanager
def locked(name: str) -> Iterator[None]:
    with open(os.path.join(folder("locks"), name), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def is_untouched(path: str) -> bool:
    try:
        return os.stat(path).st_mtime == UNTOUCHED
    except OSError:
        return False


def _make_room() -> None:
    """Drop the least recently used files. Making a link renews a file's change time."""
    kept = []
    with os.scandir(files := folder("files")) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                kept.append((entry.stat().st_ctime, entry.stat().st_size, entry.path))
    total = sum(size for _, size, _ in kept)
    most = min(MAX_BYTES, (total + shutil.disk_usage(files).free) // 2)
    for used_at, size, path in sorted(kept):
        if total > most and used_at < time.time() - SPARED_SECONDS:
            with suppress(FileNotFoundError):
                os.unlink(path)
            total -= size


def _made(parent: str, name: str) -> str:
    os.makedirs(path := os.path.join(parent, name), exist_ok=True)
    return path


@cache
def _temporary() -> str:
    atexit.register(shutil.rmtree, path := tempfile.mkdtemp(prefix="nexus-"), ignore_errors=True)
    return path
