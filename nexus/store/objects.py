"""Where files, and large payloads and results, live: a folder, or an S3 bucket."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

import structlog

from nexus.disk import sync_folder, sync_to_disk
from nexus.errors import NotFound, SetupError, Unavailable
from nexus.runs.records import Blob

log = structlog.get_logger()

MAX_INLINE_BYTES = 32 << 10
CHUNK_BYTES = 1 << 20
DRAFT_PREFIX = ".draft-"
MARK_PREFIX = "member-"  # Processes write objects with this prefix, to see whether they share a store.

Chunks = Iterable[bytes | memoryview]


class ObjectStore(Protocol):
    """A store of objects. Each call raises `Unavailable` if the storage fails."""

    def put(self, key: str, chunks: Chunks) -> None:
        """Store an object. Once this returns, the whole object survives a crash."""

    def get(self, key: str, start: int = 0) -> Iterator[bytes]: ...

    def delete(self, key: str) -> None: ...

    def has(self, key: str) -> bool: ...

    def list(self) -> Iterator[tuple[str, float]]:
        """Yield each key, with the time at which it was written."""


def open_object_store(url: str | None, default_folder: Path) -> ObjectStore:
    if url is None:
        return FolderStore(default_folder)
    if url.startswith(("s3://", "s3a://")):
        return BucketStore(url)
    raise SetupError("--object-store-url must look like s3://BUCKET/PREFIX.")


def read_whole(objects: ObjectStore, blob: Blob) -> bytes:
    """Return a blob's bytes. Raise `NotFound` if the store answers, but has lost the object."""
    try:
        whole = BytesIO(blob.body or b"")  # Unlike `join`, this does not hold the whole object twice.
        whole.writelines(objects.get(blob.key) if blob.key else ())
        return whole.getvalue()
    except Unavailable as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise NotFound(f"The object store has no {blob.key}.") from None
        raise


def discard(objects: ObjectStore, key: str) -> None:
    """Delete an object that nothing refers to. A failure is ignored, since it costs only space."""
    with suppress(Unavailable):
        objects.delete(key)


class FolderStore:
    """Stores objects in a folder.

    obstore's local store is not used, because it never calls fsync and a 202 has to outlast a power cut.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def put(self, key: str, chunks: Chunks) -> None:
        with (
            _as_unavailable(OSError),
            tempfile.NamedTemporaryFile(dir=self._folder, prefix=DRAFT_PREFIX) as draft,
        ):
            draft.writelines(chunks)
            draft.flush()
            sync_to_disk(draft.fileno())
            (self._folder / key).hardlink_to(draft.name)
            sync_folder(self._folder)

    def get(self, key: str, start: int = 0) -> Iterator[bytes]:
        with _as_unavailable(OSError), (self._folder / key).open("rb") as file:
            file.seek(start)
            yield from iter(partial(file.read, CHUNK_BYTES), b"")

    def delete(self, key: str) -> None:
        with _as_unavailable(OSError):
            (self._folder / key).unlink(missing_ok=True)

    def has(self, key: str) -> bool:
        with _as_unavailable(OSError):
            return (self._folder / key).exists()

    def list(self) -> Iterator[tuple[str, float]]:
        with _as_unavailable(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield entry.name, entry.stat().st_mtime


class BucketStore:
    """Stores objects in S3, with the endpoint, region and credentials of the usual `AWS_…` variables."""

    def __init__(self, url: str) -> None:
        try:
            from obstore.exceptions import BaseError
            from obstore.store import S3Store
        except ImportError:
            raise SetupError("S3 needs a driver: install this package with its `s3` extra.") from None
        self._errors = (BaseError, OSError)

        def connect(timeout: str) -> S3Store:
            return S3Store.from_url(
                url,
                disable_bulk_delete=True,  # Not every store has that call.
                client_options={"allow_http": True, "timeout": timeout, "read_timeout": "60s"},
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=5)},
            )

        try:
            # A timeout covers a whole call, and a download goes at the pace of our own caller.
            self._bucket, self._downloads = connect("2m"), connect("1h")
        except (BaseError, ValueError) as error:
            raise SetupError(f"--object-store-url: {str(error).splitlines()[0]}") from None

    def put(self, key: str, chunks: Chunks) -> None:
        with _as_unavailable(*self._errors):
            first = list(islice(rest := iter(chunks), 2))
            # An iterator always goes as a multipart upload, which takes three requests.
            self._bucket.put(key, first[0] if len(first) == 1 else chain(first, rest), max_concurrency=4)

    def get(self, key: str, start: int = 0) -> Iterator[bytes]:
        with _as_unavailable(*self._errors):
            found = self._downloads.get(key, options={"range": {"offset": start}} if start else None)
            yield from map(bytes, found.stream(CHUNK_BYTES))

    def delete(self, key: str) -> None:
        with _as_unavailable(*self._errors):
            self._bucket.delete(key)

    def has(self, key: str) -> bool:
        with _as_unavailable(*self._errors), suppress(FileNotFoundError):
            return bool(self._bucket.head(key))
        return False

    def list(self) -> Iterator[tuple[str, float]]:
        with _as_unavailable(*self._errors):
            for page in self._bucket.list(chunk_size=1000):
                yield from ((entry["path"], entry["last_modified"].timestamp()) for entry in page)


@contextmanager
def _as_unavailable(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        log.warning("object_store_unavailable", error=str(error).partition("\n")[0])
        raise Unavailable("The object store is not available.") from error
