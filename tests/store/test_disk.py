"""macOS is played by giving `fcntl` the command that only it has."""

import errno
import fcntl
import os
from contextlib import closing

import pytest
import sqlalchemy as sa

from nexus.credentials import SigningKeys
from nexus.errors import Unavailable
from nexus.store.database import Database
from nexus.store.objects import FolderStore

F_FULLFSYNC = 51


class Drive:
    def __init__(self):
        self.flushed, self.cached, self.error = [], [], None

    def control(self, descriptor, command):
        assert command == F_FULLFSYNC
        if self.error:
            raise OSError(self.error, os.strerror(self.error))
        self.flushed.append(os.fstat(descriptor).st_ino)


@pytest.fixture
def drive(monkeypatch):
    drive = Drive()
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", drive.control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: drive.cached.append(os.fstat(descriptor).st_ino))
    return drive


def inodes(*paths):
    return [path.stat().st_ino for path in paths]


def test_on_macos_an_object_and_its_name_leave_the_drives_cache(drive, tmp_path):
    FolderStore(tmp_path).put("a", [b"content"])

    assert drive.flushed == inodes(tmp_path / "a", tmp_path)


def test_on_macos_new_signing_keys_and_their_name_leave_the_drives_cache(drive, tmp_path):
    SigningKeys.from_file(tmp_path / "keys")

    assert drive.flushed == inodes(tmp_path / "keys", tmp_path)


def test_a_file_system_without_a_full_sync_gets_a_plain_one(drive, tmp_path):
    drive.error = errno.ENOTSUP

    FolderStore(tmp_path).put("a", [b"content"])

    assert drive.cached == inodes(tmp_path / "a", tmp_path)


def test_a_full_sync_that_fails_is_not_taken_for_done(drive, tmp_path):
    drive.error = errno.EIO

    with pytest.raises(Unavailable):
        FolderStore(tmp_path).put("a", [b"content"])


@pytest.mark.parametrize("pragma", ["fullfsync", "checkpoint_fullfsync"])
def test_sqlite_is_told_to_empty_the_drives_cache(tmp_path, pragma):
    with closing(Database(f"sqlite:///{tmp_path}/nexus.db")) as database:
        assert database.write(lambda tx: tx.execute(sa.text(f"PRAGMA {pragma}")).scalar_one()) == 1
