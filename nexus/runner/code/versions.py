"""Says which version of a folder's code is meant."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..data.files import sha256_of

GIT_SECONDS = 5
MAX_READ_BYTES = 1 << 20


def version_of(folder: str, paths: Iterable[str]) -> dict[str, Any]:
    """Return a digest of these files, with the folder's commit. A large file counts by its size and time."""
    digest = hashlib.sha256()
    for name in sorted(os.path.relpath(os.path.join(folder, path), folder) for path in paths):
        with suppress(OSError):
            status = os.stat(path := os.path.join(folder, name))
            content = (
                sha256_of(path) if status.st_size <= MAX_READ_BYTES else (status.st_size, status.st_mtime)
            )
            digest.update(ascii((name, content)).encode())
    return {"sha256": digest.hexdigest(), **commit_of(folder)}


def commit_of(folder: str) -> dict[str, Any]:
    """Return the folder's git commit and whether the folder differs from it, or nothing if it has none."""
    parent = os.path.abspath(folder)
    while not os.path.exists(os.path.join(parent, ".git")):
        if parent == (parent := os.path.dirname(parent)):
            return {}
    import subprocess

    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--", "."]
    with suppress(OSError, subprocess.SubprocessError):
        status = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=GIT_SECONDS)
        lines = status.stdout.decode(errors="replace").splitlines()
        if (commit := lines[0].removeprefix("# branch.oid ")).isalnum():
            # Untracked hidden files are not code, so they do not make the folder dirty.
            changes = (line for line in lines if not line.startswith(("#", "? .")))
            return {"commit": commit, "dirty": any("__pycache__" not in line for line in changes)}
    return {}
