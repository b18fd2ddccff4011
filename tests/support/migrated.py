"""New databases as copies of a migrated one. Copying is much faster than migrating."""

import sqlite3
import tempfile
import uuid
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from nexus.store.database import Database
from nexus.store.migrate import upgrade


def sqlite_file(path):
    path.write_bytes(_sqlite_original())
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(_give_own_id())
    return f"sqlite:///{path}"


@contextmanager
def postgresql_database(server):
    with server.database(_postgresql_original(server)) as url:
        server.execute(_give_own_id(), url.rpartition("/")[2])
        yield url


def _give_own_id():
    """Installations that had the same id would take each other's Jobs for their own."""
    return f"UPDATE installation SET id = '{uuid.uuid4().hex}'"


@cache
def _sqlite_original():
    with tempfile.TemporaryDirectory() as folder:
        _migrate(f"sqlite:///{folder}/nexus.db")
        return Path(folder, "nexus.db").read_bytes()


@cache
def _postgresql_original(server):
    server.execute("CREATE DATABASE migrated")
    _migrate(server.url("migrated"))
    return "migrated"


def _migrate(url):
    with closing(Database(url)) as database:
        upgrade(database)
