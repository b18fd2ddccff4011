"""A backup is a folder with a copy of the database, the objects that it refers to, and the signing keys."""

import fcntl
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import cache, partial
from pathlib import Path

import msgspec
import structlog

from nexus import __version__
from nexus.access.tokens import local_user
from nexus.admission.lanes import Lane
from nexus.credentials import SigningKeys
from nexus.disk import FOLDER_LOCK, sync_folder, sync_to_disk
from nexus.errors import SetupError
from nexus.runner.data.files import sha256_of
from nexus.runs.accounting.changes import Change
from nexus.runs.records import Run, timestamp
from nexus.settings import Settings
from nexus.store import copying, migrate
from nexus.store.database import Database, Transaction
from nexus.store.objects import FolderStore, open_object_store
from nexus.store.queries import history, runs
from nexus.store.queries.fleet import changes, members, tokens
from nexus.store.queries.work import gates
from nexus.store.transitions.attempts.meter import stop_counting
from nexus.store.transitions.restore import hold_unfinished
from nexus.templates.configuration import Configuration
from nexus.workers.membership import BEAT_SECONDS

log = structlog.get_logger()

SUMMARY, DATABASE, OBJECTS, KEYS = "backup.json", "database.sqlite", "objects", "signing-keys"


class Summary(msgspec.Struct, rename="camel"):
    """A backup's summary. It is written last, so a folder without it is not a whole backup."""

    release: str
    made_at: str
    runs: int
    objects: int
    missing_objects: list[str]  # Runs refer to these objects, but the object store did not have them.
    has_keys: bool
    checksums: dict[str, str]  # This has the SHA-256 of each file, by its path in the folder.


class Restored(msgspec.Struct):
    held_runs: int
    tokens: list[str]  # These are the names of the tokens that work.
    needs_keys: bool = False  # This is true if the backup's signing key is not among those in use.


def back_up(settings: Settings, folder: Path) -> Summary:
    """Write a backup into the folder. The installation may be running."""
    settings.require_database()
    if folder.exists() and any(folder.iterdir()):
        raise SetupError(f"{folder} is not empty. Give each backup a folder of its own.")
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    made_at = timestamp(time.time())
    with closing(Database(settings.effective_database_url)) as database:
        copying.dump(database, folder / DATABASE)
    # An object is written before the row that refers to it, and never changes.
    store = open_object_store(settings.object_store_url, settings.objects_folder)
    copies, count, missing = FolderStore(folder / OBJECTS), 0, []
    with copying.open_file(folder / DATABASE) as copy:
        run_count = copy.read(copying.count_runs)
        for key in copying.object_keys(copy):
            if store.has(key):
                copies.put(key, store.get(key))
                count += 1
            else:
                missing.append(key)
    with (folder / DATABASE).open("rb") as file:
        sync_to_disk(file.fileno())
    if has_keys := settings.signing_keys_file.exists():
        _write(folder / KEYS, settings.signing_keys_file.read_bytes())
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    checksums = {str(path.relative_to(folder)): sha256_of(str(path)) for path in files}
    summary = Summary(__version__, made_at, run_count, count, missing, has_keys, checksums)
    _write(folder / SUMMARY, msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
    return summary


def read_summary(folder: Path) -> Summary:
    try:
        return msgspec.json.decode((folder / SUMMARY).read_bytes(), type=Summary)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        raise SetupError(f"{folder} is not a whole backup: it has no readable {SUMMARY}.") from None


def restore(settings: Settings, folder: Path, *, replaces: bool) -> Restored:
    """Restore a backup. The database changes in one transaction, after all else is in place."""
    summary = read_summary(folder)
    for name, checksum in summary.checksums.items():
        if not (folder / name).is_file() or sha256_of(str(folder / name)) != checksum:
            raise SetupError(f"{folder} is not a whole backup: {name} is missing or damaged.")
    settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    _set_aside_if_damaged(settings, replaces=replaces)
    with _unused(settings) as database, tempfile.TemporaryDirectory(dir=settings.data) as scratch:
        if not replaces and (count := database.read(copying.count_runs)):
            raise SetupError(f"{database.description} holds {count:,} runs. Give --replace to discard them.")
        upgraded = Path(shutil.copyfile(folder / DATABASE, Path(scratch, DATABASE)))
        with copying.open_file(upgraded) as copy:
            migrate.require_known(copy)
            migrate.upgrade(copy)
            _restore_objects(settings, folder, set(copying.object_keys(copy)) - set(summary.missing_objects))
        needs_keys = summary.has_keys and not _restore_keys(settings, folder / KEYS)
        copying.load(
            database, upgraded, partial(_hold, made_at=datetime.fromisoformat(summary.made_at).timestamp())
        )
        return _outcome(database, needs_keys)


def hold_in_place(settings: Settings) -> Restored:
    """Hold the runs of a database that was restored by other means.

    `pg_restore` and volume snapshots are such means.
    """
    settings.require_database()
    with _unused(settings) as database:
        copying.change_whole(database, _hold)
        return _outcome(database, needs_keys=False)


def _set_aside_if_damaged(settings: Settings, *, replaces: bool) -> None:
    """Rename a damaged SQLite file, which cannot be overwritten table by table."""
    with closing(Database(settings.effective_database_url)) as database:
        if not (path := copying.damaged_file(database)):
            return
    if not replaces:
        raise SetupError(f"{path} is damaged. Give --replace to set it aside.")
    with (settings.data / FOLDER_LOCK).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"A server is using {settings.data}. Stop all of Nexus first.") from None
        new_name = f"{path}.damaged-{int(time.time())}"
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{new_name}{suffix}")
    log.warning("damaged_database_set_aside", file=new_name)


@contextmanager
def _unused(settings: Settings) -> Iterator[Database]:
    """Open a database that no process uses, at this release's schema.

    A process that was killed a moment ago is told from a live one because it no longer renews its row.
    """
    with closing(Database(settings.effective_database_url)) as database:
        migrate.require_known(database)
        database.align_clock()
        if migrate.revision_of(database) and (before := database.read(members.living)):
            time.sleep(2 * BEAT_SECONDS)
            for member in database.read(members.living):
                if member not in before:
                    raise SetupError(
                        f"{member.name} is using {database.description}. Stop all of Nexus first."
                    )
        migrate.upgrade(database)
        yield database


def _restore_objects(settings: Settings, folder: Path, keys: set[str]) -> None:
    store = open_object_store(settings.object_store_url, settings.objects_folder)
    for key in keys:
        if not store.has(key):
            store.put(key, FolderStore(folder / OBJECTS).get(key))


def _restore_keys(settings: Settings, saved: Path) -> bool:
    """Restore the keys unless there are keys already.

    Return False if the keys in use would refuse what the backup's key signed.
    """
    if not settings.signing_keys_file.exists():
        _write(settings.signing_keys_file, saved.read_bytes())
    return SigningKeys.from_file(saved).current_id in SigningKeys.from_file(settings.signing_keys_file).ids


def _hold(tx: Transaction, made_at: float | None = None) -> None:
    @cache
    def configuration(configuration_id: str) -> Configuration:
        return Configuration.from_document(runs.configuration_document(tx, configuration_id))

    def lane_of(run: Run) -> str:
        return Lane.of(run.queue, configuration(run.configuration_id), run.depth).key

    members.forget_all(tx)
    history.move_cursors_on(tx)
    stop_counting(tx, made_at)
    hold_unfinished(tx, lane_of)
    changes.record(tx, Change(local_user(), "restore", "database", migrate.installation_id(tx)))


def _outcome(database: Database, needs_keys: bool) -> Restored:
    working = {token.name for token in database.read(tokens.issued) if not token.lapse(database.clock())}
    return Restored(database.read(gates.count_restored), sorted(working), needs_keys)


def _write(path: Path, content: bytes) -> None:
    path.touch(mode=0o600)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        sync_to_disk(file.fileno())
    sync_folder(path.parent)
