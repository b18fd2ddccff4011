"""Files in parameters and results. In JSON a file is `{"$file": "sha256:DIGEST/NAME"}`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any
from weakref import WeakKeyDictionary, finalize

KEY = "$file"
MAX_NAME_BYTES, MAX_PART_BYTES = 1000, 255
CHUNK_BYTES = 1 << 20
MAX_HELD = 200

_IN_JSON = re.compile(rb'"\$file"\s*:\s*("sha256:[0-9a-f]{64}/(?:[^"\\]|\\.){0,6000}")')
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f-\x9f\\\ud800-\udfff]")

Source = Callable[[], Iterable[bytes]]


class File:
    """A file to send with a run's parameters or result, or one that has come back in a result."""

    # A runner may have two copies of this class, its own and an installed one, so `isinstance` would not do.
    is_nexus_file = True

    def __init__(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        self.path: str | None = os.path.abspath(os.path.expanduser(path))  # It is None for a stored file.
        self.name = check_name(name or os.path.basename(self.path))
        self.sha256: str | None = None
        self._source: Source | None = None
        self.version = _hold(self) if "NEXUS_RUN_ID" in os.environ else None

    @classmethod
    def stored(cls, sha256: str, name: str, source: Source) -> File:
        file = cls(name, name)
        file.path, file.sha256, file._source = None, sha256, source
        return file

    def __repr__(self) -> str:
        return f"File({self.path or self.name!r})"

    def __fspath__(self) -> str:
        """Return a path to open. A stored file is fetched at the first call, and cannot be written."""
        if self.path:
            return self.path if os.path.exists(self.path) or self not in _held else f"/dev/fd/{_held[self]}"
        from . import cache

        assert self.sha256
        return cache.path_of(self.sha256, self.name, self._copy_to)

    def read_bytes(self) -> bytes:
        import io

        self._copy_to(whole := io.BytesIO())
        return whole.getvalue()

    def download(self, path: str | os.PathLike[str] = ".") -> Any:
        """Save the file at this path or, if that is a folder, in it. Return where it went, as a `Path`."""
        from pathlib import Path

        is_folder = os.path.isdir(path := os.path.expanduser(path)) or path.endswith(os.sep)
        target = Path(path_within(path, self.name) if is_folder else path)
        write_whole(str(target), self._copy_to)
        return target

    def _copy_to(self, target: IO[bytes]) -> None:
        import hashlib

        digest = hashlib.sha256()
        for chunk in self._source() if self._source else chunks_of(os.fspath(self)):
            digest.update(chunk)
            target.write(chunk)
        if self.sha256 not in (None, digest.hexdigest()):
            raise OSError(
                f"The file {self.name} is damaged: its bytes do not have the SHA-256 {self.sha256}."
            )


_held: WeakKeyDictionary[File, int] = WeakKeyDictionary()


def _hold(file: File) -> tuple[int, int] | None:
    """Keep a run's file open, since a temporary one may be deleted before the function's value is sent.

    Return the file's size and time at this moment.
    """
    assert file.path
    if not os.path.isfile(file.path):
        return None
    if len(_held) < MAX_HELD:
        _held[file] = os.open(file.path, os.O_RDONLY)
        finalize(file, os.close, _held[file])
    return (status := os.stat(file.path)).st_size, status.st_mtime_ns


def is_file(value: object) -> bool:
    return hasattr(type(value), "is_nexus_file")


def check_name(name: str) -> str:
    """Return the name, or raise `ValueError`.

    A name may have folders in it, but cannot lead out of the folder in which the file is saved.
    """
    if fault := _fault_of(name):
        raise ValueError(f"{name[:100]!r} {fault}")
    return name


def _fault_of(name: str) -> str | None:
    parts = name.split("/")
    if _FORBIDDEN.search(name) or {"", ".", ".."} & set(parts):
        return "cannot name a file. Use a name such as plot.png or plots/first.png"
    is_long = (
        len(name.encode()) > MAX_NAME_BYTES or max(len(part.encode()) for part in parts) > MAX_PART_BYTES
    )
    return "is too long for a file's name" if is_long else None


def path_within(folder: str, name: str) -> str:
    path, inside = os.path.join(folder, check_name(name)), os.path.realpath(folder)
    if os.path.commonpath([inside, os.path.realpath(os.path.dirname(path))]) != inside:
        raise OSError(f"The file {name} would be saved outside {folder}, through a symbolic link.")
    return path


def write_whole(path: str, write: Callable[[IO[bytes]], None]) -> None:
    """Write a file, which appears only once it is complete."""
    os.makedirs(folder := os.path.dirname(path) or ".", exist_ok=True)
    draft = os.path.join(folder, f".draft-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            write(file)
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def chunks_of(path: str) -> Iterable[bytes]:
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def first_bytes(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield exactly as much as a request has announced, or its server would wait for the rest."""
    file.seek(0)
    while size:
        if not (chunk := file.read(min(size, CHUNK_BYTES))):
            raise ValueError(f"{file.name} became shorter while it was sent")
        size -= len(chunk)
        yield chunk


def sha256_of(path: str) -> str:
    import hashlib

    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"{path} is not a regular file. To send a folder, pack it with shutil.make_archive")
    digest = hashlib.sha256()
    for chunk in chunks_of(path):
        digest.update(chunk)
    return digest.hexdigest()


def reference(sha256: str, name: str) -> dict[str, str]:
    return {KEY: f"sha256:{sha256}/{name}"}


def references_in(document: bytes | memoryview) -> list[tuple[str, str]]:
    """Return the digest and the name of each file, without parsing the document, which may be very large."""
    return [_parts_of(json.loads(match[1])) for match in _IN_JSON.finditer(document)]


def loads(text: str, make: Callable[[str, str], object]) -> Any:
    """Parse JSON, and replace each file with what `make` gives for its digest and its name."""
    # The server checked the rights to exactly the files that this search finds.
    found = f'"{KEY}"' in text and {
        each for each in references_in(text.encode(errors="replace")) if not _fault_of(each[1])
    }
    if not found:
        return json.loads(text)

    def convert(fields: dict[str, Any]) -> object:
        is_reference = len(fields) == 1 and isinstance(fields.get(KEY), str)
        return make(*parts) if is_reference and (parts := _parts_of(fields[KEY])) in found else fields

    return json.loads(text, object_hook=convert)


def _parts_of(text: str) -> tuple[str, str]:
    sha256, _, name = text.removeprefix("sha256:").partition("/")
    return sha256, name
