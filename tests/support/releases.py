"""Earlier releases, taken from this checkout's history."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import cached

RELEASES = {"0006": "3738641"}  # The commit that wrote each schema.


def program_of(commit):
    """The `nexus` command of that commit, on today's libraries."""

    def unpack(folder):
        packages = ["nexus", "workers", "migrations"]
        archive = subprocess.run(
            ["git", "archive", commit, *packages], cwd=Path(__file__).parents[2], capture_output=True
        )
        if archive.returncode:
            pytest.skip(f"this checkout does not have commit {commit}")
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        (folder / "command").write_text(
            f'#!/bin/sh\nPYTHONPATH={folder} exec {sys.executable} -P -m nexus "$@"\n'
        )
        (folder / "command").chmod(0o755)

    return cached("release", commit + sys.executable, unpack) / "command"
