"""Zip files whose bytes depend only on the names and contents of their files."""

import os
import shutil
import tempfile
import time
import weakref
import zipfile
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path

from nexus.errors import InvalidRequest
from nexus.runner.data.files import sha256_of
from nexus.shipping.selection import shipped_files

# A file's times may not change with an edit that follows another this closely.
CLOCK_TICK_SECONDS = 2

Stamp = tuple[int, int, int, int]


class Temporary:
    """A file that is deleted with the last reference to this object."""

    def __init__(self) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="nexus-")
        os.close(descriptor)
        weakref.finalize(self, Path(self.path).unlink, missing_ok=True)


class Archive(Temporary):
    def __init__(self, members: Mapping[str, Path | bytes]) -> None:
        super().__init__()
        self.names = frozenset(members)
        # Nothing is compressed, since the bytes would then depend on the version of zlib.
        with zipfile.ZipFile(self.path, "w") as archive:
            for name, content in sorted(members.items()):
                _add(archive, name, content)
        self.sha256 = sha256_of(self.path)


def archive_of(folder: Path, left_out: Collection[str] = ()) -> Archive:
    """Pack the folder, or return its last archive if no file has changed since."""
    try:
        stamps = tuple((name, stamp_of(each)) for name, each in shipped_files(folder, left_out).items())
        pack = _pack if all(is_settled(stamp) for _, stamp in stamps) else _pack.__wrapped__
        return pack(folder, stamps)
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"The code in {folder} cannot be packed: {error}") from None


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_settled(stamp: Stamp) -> bool:
    """Return whether any later edit is sure to give the file another stamp."""
    return stamp[-1] / 1e9 < time.time() - CLOCK_TICK_SECONDS


@lru_cache(maxsize=8)
def _pack(folder: Path, stamps: tuple[tuple[str, Stamp], ...]) -> Archive:
    return Archive({name: folder / name for name, _ in stamps})


def _add(archive: zipfile.ZipFile, name: str, content: Path | bytes) -> None:
    entry = zipfile.ZipInfo(name)
    is_program = isinstance(content, Path) and content.stat().st_mode & 0o100
    entry.external_attr = (0o100755 if is_program else 0o100644) << 16
    if isinstance(content, bytes):
        return archive.writestr(entry, content)
    with content.open("rb") as source, archive.open(entry, "w") as target:
        return shutil.copyfileobj(source, target)
