"""Uploads the files that a run returns."""

from __future__ import annotations

import os
import time
from urllib.parse import quote

from ..variables import SHARED_FOLDER, attempt_url
from . import files
from .files import File

_IMPORTED_AT = time.time()


class Outputs:
    """The files of one result. Different files with one name are numbered, as in `plot-2.png`."""

    def __init__(self, run_began_at: float = _IMPORTED_AT) -> None:
        self._run_began_at = run_began_at
        self._digests: dict[str, str] = {}  # The keys are the files' names.
        self._versions: dict[str, object] = {}  # The keys are the files' paths.

    def reference_to(self, file: File) -> dict[str, str]:
        sha256 = files.sha256_of(path := os.fspath(file))
        if self._versions.setdefault(path, file.version) != file.version:
            raise OSError(
                f"{path} was written again after an earlier File was made of it. Give each its own path"
            )
        name, (stem, suffix), number = file.name, os.path.splitext(file.name), 1
        while self._digests.get(name, sha256) != sha256:
            name = f"{stem}-{(number := number + 1)}{suffix}"
        if name not in self._digests:
            try:
                upload(f"files/{quote(name)}?sha256={sha256}", path)
            finally:  # If another run has spoilt the upload, that is the cause to give.
                self._require_to_be_ours(path)
            self._digests[name] = sha256
        return files.reference(sha256, name)

    def _require_to_be_ours(self, path: str) -> None:
        """Raise if another run has returned the same path meanwhile.

        On a local shard, runs without shipped code share a folder, and may write the same file.
        """
        is_shared = SHARED_FOLDER in os.environ and not path.startswith("/dev/fd/")
        if not is_shared or os.path.getmtime(path) < self._run_began_at - 0.01:
            return
        import hashlib

        from . import cache

        mark = os.path.join(cache.folder("returned"), hashlib.sha256(os.fsencode(path)).hexdigest()[:4])
        with cache.locked("returned"), open(mark, "a+", errors="surrogateescape") as last:
            last.seek(0)
            at, run_id, returned = (last.read() or "0  ").split(" ", 2)
            last.truncate(0)
            last.write(f"{time.time()} {os.environ['NEXUS_RUN_ID']} {path}")
        if returned == path and float(at) > self._run_began_at and run_id != os.environ["NEXUS_RUN_ID"]:
            raise OSError(
                f"run {run_id} returned {path} too while this run was going on, so either may have "
                "the other's file. Write it to a temporary folder, or give the template `dispatch.code`"
            )


def upload(route: str, path: str) -> None:
    from ..calls import call_patiently

    with open(path, "rb") as body:
        call_patiently("PUT", f"{attempt_url()}/{route}", body, "application/octet-stream")
