"""Backing up in the middle of a sweep, and putting the backup back after that has finished."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support import servers
from tests.support.manifests import GET, PUT, template, write_manifests
from tests.support.nexus import bearer, nexus
from tests.support.processes import eventually
from tests.support.programs import run

pytestmark = pytest.mark.slow

GATED = template(
    "gated",
    f"""echo "$NEXUS_RUN_ID" >> starts; until [ -e gate ]; do sleep 0.05; done
    {GET} "$NEXUS_PAYLOAD_URL" | {PUT} "$NEXUS_RESULT_URL" """,
)
LARGE = {"text": "x" * 100_000}
ROWS = [{"row": row} for row in range(5)]


@pytest.fixture
def templates(tmp_path):
    return write_manifests(tmp_path / "templates", GATED)


def start_sweep(server):
    """Start a sweep of which two rows run, while the rest wait."""
    sweep, ids = server.sweep("gated", ROWS)
    for run_id in ids[:2]:
        server.started(run_id)
    return sweep, ids


def finish_and_stop(server, templates, ids):
    (templates / "gate").touch()
    eventually(lambda: all(each["endedAt"] for run_id in ids for each in server.finished(run_id)["attempts"]))
    cursor = list(server.events("events", after="0-0", duration=0))[-1].id
    server.stop()
    return cursor


def succeeding(*arguments, **options):
    done = nexus(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_after_a_restore_unfinished_runs_are_held_until_an_operator_decides(
    database_url, start_server, templates, tmp_path
):
    storage = ["--data", tmp_path / "data", "--database-url", database_url]
    server = start_server("--database-url", database_url, "--local-slots", 2, "--auth")
    as_admin = {"environment": {"NEXUS_URL": server.url, "NEXUS_TOKEN": server.sign_in()}}
    leaver = server.new_token("leaver")
    large = server.finished(server.submit("echo", LARGE))["id"]
    sweep, ids = start_sweep(server)
    *wanted, unwanted = ids

    assert "6 runs and 2 objects" in succeeding("backup", tmp_path / "backup", *storage)
    assert "Stop all of Nexus" in nexus("restore", tmp_path / "backup", "--replace", *storage).stderr
    server.cancel(unwanted)
    succeeding("token", "revoke", "leaver", *storage)
    cursor = finish_and_stop(server, templates, ids)
    shutil.rmtree(server.data / "objects")
    assert "holds 6 runs. Give --replace" in nexus("restore", tmp_path / "backup", *storage).stderr
    assert "now held: 5" in succeeding("restore", tmp_path / "backup", "--replace", *storage)
    server.start()

    for run_id in ids:
        server.reason_mentions(run_id, "held because the database was restored")
    assert json.loads(server.result(large)) == LARGE
    assert server.http.get("/api/v1/me", headers=bearer(leaver)).status_code == 401
    assert sorted(
        each["id"] for each in json.loads(succeeding("list", "--held", "--json", **as_admin))
    ) == sorted(ids)
    assert sorted((templates / "starts").read_text().split()) == sorted(wanted)
    succeeding("cancel", unwanted, **as_admin)
    assert "released: 4" in succeeding("release", "--sweep", sweep, **as_admin)

    assert [json.loads(server.result(run_id)) for run_id in wanted] == ROWS[:4]
    assert unwanted not in (templates / "starts").read_text()
    news = [json.loads(event.data) for event in server.events("events", after=cursor, duration=0)]
    assert sorted(each["run"] for each in news if each["stage"] == "COMPLETED") == sorted(wanted)
    assert "Traceback" not in server.log


def test_a_backup_of_either_kind_of_database_goes_into_the_other(start_server, postgresql, tmp_path):
    server = start_server()
    run_id = server.finished(server.submit("echo", LARGE))["id"]
    eventually(lambda: server.get(run_id)["attempts"][0]["endedAt"])
    before = server.get(run_id)
    succeeding("backup", tmp_path / "first", "--data", server.data)
    server.stop()
    shutil.rmtree(server.data)

    with postgresql.database() as url:
        succeeding("restore", tmp_path / "first", "--data", tmp_path / "between", "--database-url", url)
        succeeding("backup", tmp_path / "second", "--data", tmp_path / "between", "--database-url", url)
    succeeding("restore", tmp_path / "second", "--data", server.data)
    server.start()

    links = {"resultUri": None, "payloadUri": None}
    assert server.get(run_id) | links == before | links
    assert server.http.get(before["resultUri"]).json() == LARGE, "the signing key came back too"


def test_a_backup_that_is_not_whole_is_refused_and_a_whole_one_replaces_a_damaged_file(
    start_server, tmp_path
):
    server = start_server()
    server.finished(server.submit("echo", LARGE))
    succeeding("backup", tmp_path / "backup", "--data", server.data)
    assert "is not empty" in nexus("backup", tmp_path / "backup", "--data", server.data).stderr
    later = server.finished(server.submit("silent"))["id"]
    server.stop()

    for name, path in (("no-object", "objects/*"), ("cut-short", "database.sqlite")):
        next(shutil.copytree(tmp_path / "backup", tmp_path / name).glob(path)).write_bytes(b"")
    for folder in ("no-object", "cut-short", "templates"):
        refusal = nexus("restore", tmp_path / folder, "--replace", "--data", server.data)
        assert (refusal.returncode, "is not a whole backup" in refusal.stderr) == (2, True)

    server.start()
    assert server.get(later)["stage"] == "COMPLETED"

    server.stop()
    os.truncate(server.data / "nexus.db", 8192)
    assert "is damaged. Give --replace" in nexus("restore", tmp_path / "backup", "--data", server.data).stderr
    succeeding("restore", tmp_path / "backup", "--replace", "--data", server.data)
    server.start()
    assert (len(server.runs()), len(list(server.data.glob("nexus.db.damaged-*[0-9]")))) == (1, 1)


def test_a_backup_of_a_database_that_no_server_has_used_is_an_error(start_server, tmp_path):
    data = tmp_path / "data"
    succeeding("token", "create", "first", "--data", data)  # This creates the database.

    unused = nexus("backup", tmp_path / "unused", "--data", data)
    assert (unused.returncode, "No server seems to have used this database" in unused.stderr) == (1, True)

    start_server().stop()
    assert "has 0 runs" in succeeding("backup", tmp_path / "used", "--data", data)


@pytest.mark.parametrize("is_told", [False, True])
def test_a_file_that_is_put_back_by_hand_makes_no_success_of_a_newer_job(
    start_server, templates, tmp_path, is_told
):
    server = start_server("--local-slots", 2)
    _, ids = start_sweep(server)
    with closing(sqlite3.connect(server.data / "nexus.db")) as live:
        live.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])
    cursor = finish_and_stop(server, templates, ids)

    for stale in server.data.glob("nexus.db*"):
        stale.unlink()
    (tmp_path / "copy.db").rename(server.data / "nexus.db")
    if is_told:
        succeeding("restore", "--in-place", "--data", server.data)
    server.start()

    if is_told:
        assert "released: 5" in server.cli("release", "--held").stdout
    endings = [run["resultStored"] or run["error"]["kind"] for run in map(server.finished, ids)]
    assert endings == ([True] * 5 if is_told else ["report-lost"] * 2 + [True] * 3)
    beyond = f"0-{int(cursor.partition('-')[2]) + 10**17}"
    assert list(server.events(f"runs/{ids[0]}/events", after=beyond))[-1].event == "end"


def test_events_go_on_after_pg_restore_into_a_new_server(start_server, postgresql, tmp_path):
    with postgresql.database() as url:
        postgresql.execute(
            "DO $$ BEGIN FOR n IN 1..3000 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$"
        )
        server = start_server("--database-url", url)
        old, other_old = (server.finished(server.submit("silent"))["id"] for _ in range(2))
        cursor = list(server.events("events", after="0-0", duration=0))[-1].id
        server.stop()
        run(postgresql.programs / "pg_dump", "--format=custom", "--file", tmp_path / "dump", url)

    with servers.postgresql() as other, other.database() as url:
        run(other.programs / "pg_restore", "--dbname", url, tmp_path / "dump")
        server = start_server("--database-url", url)
        new = server.finished(server.submit("silent"))["id"]
        server.http.post(f"/algorithm/v1/metadata/tags/silent/requests/{old}", json={"newTag": "kept"})

        def runs_after(position):
            events = server.events("events", after=position, duration=0)
            return [json.loads(each.data)["run"] for each in events]

        eventually(lambda: runs_after(cursor)[-1:] == [old])
        assert runs_after(cursor) == [new] * len(server.messages(new)) + [old]
        assert set(runs_after("0-0")) == {old, other_old, new}
        server.stop()
