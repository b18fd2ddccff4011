"""A process's own copy of a shipped folder, which each run finds as the import left it."""

from __future__ import annotations

import os
import shutil
import zipfile
from contextlib import suppress
from typing import Any

from ..data import cache
from ..data.inputs import stored_file


class Folder:
    """Unpacks the shipped code, and changes the working folder to it."""

    def __init__(self, code: dict[str, Any]) -> None:
        self.path = cache.scratch("code")
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._entries: dict[str, set[str]] = {}  # The names in each folder.
        self._watched: list[str] = []
        os.chdir(self.path)
        if "sha256" in code:
            self._archive = zipfile.ZipFile(os.fspath(stored_file(code["sha256"], "code.zip")))
            self._members = {self._extract(each): each for each in self._archive.infolist()}
        roots = (*code.get("paths", ()), ".")
        self.import_paths = [os.path.normpath(os.path.join(self.path, each)) for each in roots]

    def remember(self) -> None:
        """Record the state to which `restore` returns.

        Modules are not watched, which keeps the check quick. Nothing reads them after the import.
        """
        tree = (each for each in os.walk(self.path) if not each[0].endswith("__pycache__"))
        self._entries = {parent: {*folders, *files} for parent, folders, files in tree}
        self._watched = [*self._entries, *(path for path in self._members if not path.endswith(".py"))]
        self._mark()

    def restore(self) -> None:
        """Undo what a run has written, so that the next cannot mistake it for its own."""
        if not (changed := [path for path in self._watched if not cache.is_untouched(path)]):
            return
        for path in changed:
            if path in self._entries:
                os.makedirs(path, exist_ok=True)
                for name in set(os.listdir(path)) - self._entries[path] - {"__pycache__"}:
                    _remove(os.path.join(path, name))
            else:
                _remove(path)
        for path, member in self._members.items():
            if not os.path.exists(path):
                self._extract(member)
        self._mark()

    def _mark(self) -> None:
        for path in self._watched:
            with suppress(FileNotFoundError):
                os.utime(path, (cache.UNTOUCHED, cache.UNTOUCHED))

    def _extract(self, member: zipfile.ZipInfo) -> str:
        path = self._archive.extract(member, self.path)
        if member.external_attr >> 16 & 0o100:
            os.chmod(path, 0o755)
        return path


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
