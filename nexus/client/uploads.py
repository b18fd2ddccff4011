"""The files that a submission needs on the server. Only those that the server lacks are sent."""

from functools import lru_cache
from pathlib import Path

import msgspec

from nexus.client.transport import Call, Plan
from nexus.runner.data.files import File, reference, sha256_of
from nexus.runs.files import MAX_FILES
from nexus.shipping.archive import Archive, Stamp, Temporary, is_settled, stamp_of


class Uploads:
    def __init__(self) -> None:
        self.digests: dict[str, str] = {}  # This has the digest of each of the caller's own files, by path.
        self._unsent: dict[str, File] = {}
        self._kept: list[Temporary] = []

    def reference_to(self, file: File) -> dict[str, str]:
        if file.path and file.path not in self.digests:
            stamp = stamp_of(Path(file.path).stat())
            self.digests[file.path] = _digest(file.path, stamp) if is_settled(stamp) else sha256_of(file.path)
        sha256 = file.sha256 or self.digests[str(file.path)]
        self._unsent[sha256] = file
        return reference(sha256, file.name)

    def add_archive(self, archive: Archive) -> str:
        self._unsent[archive.sha256] = File(self.keep(archive))
        return archive.sha256

    def keep(self, temporary: Temporary) -> str:
        self._kept.append(temporary)
        return temporary.path

    def send(self) -> Plan[None]:
        digests = list(self._unsent)
        for start in range(0, len(digests), MAX_FILES):
            asked = msgspec.json.encode({"sha256": digests[start : start + MAX_FILES]})
            answer = yield Call("POST", "/api/v1/files/missing", body=asked)
            for sha256 in msgspec.json.decode(answer.content)["sha256"]:
                # A file from another server's result is fetched first.
                path = yield self._unsent[sha256].__fspath__
                yield Call("PUT", f"/api/v1/files/{sha256}", upload=Path(path))
        self._unsent.clear()


@lru_cache(maxsize=4096)
def _digest(path: str, stamp: Stamp) -> str:
    return sha256_of(path)
