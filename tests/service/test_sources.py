"""A result is reused only while the files, Secrets and ConfigMaps that its run read are unchanged."""

import math

import pytest

from nexus.admission.capacity import ShardTerms
from nexus.service.submit import local_files
from nexus.service.submit.sources import withdraw_outdated_memos
from nexus.store.queries.fleet import leases, sync_statuses
from nexus.store.queries.fleet import shards as shard_queries
from nexus.sync.rules.statuses import State, SyncStatus
from tests.support.endings import succeed
from tests.support.manifests import template

MEMOIZED = {"memoizeSeconds": 600}
FILES = {
    "model.py": "import helpers\nfrom package.main import solve",
    "helpers.py": "",
    "package/main.py": "from . import rules",
    "package/rules.py": "",
    "my data/rates.csv": "",
    "unrelated.py": "",
}
SETTINGS = "ConfigMap/settings"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A template that has no file of its own runs in the server's working folder."""
    for name, text in FILES.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(text)
    monkeypatch.chdir(tmp_path / "code")
    return tmp_path / "code"


def edit(path):
    path.write_text(path.read_text() + "\n")


def reused(pipeline):
    return pipeline.run(pipeline.submit("memo")).memo_of


def test_an_edit_to_a_file_that_the_command_uses_ends_the_reuse(pipeline, folder):
    variable = {"environmentVariables": [{"name": "SCRIPT", "value": "model.py"}]}
    for spec, name in [
        ({"command": "python3 model.py"}, "model.py"),
        ({"command": "python3 model.py"}, "helpers.py"),
        ({"command": "python3 model.py"}, "package/rules.py"),
        ({"command": "python3 -m package.main"}, "package/rules.py"),
        ({"args": ["cd package && python3 main.py; echo done >> ../unrelated.py"]}, "package/main.py"),
        ({"args": ["wc 'my data/rates.csv'"]}, "my data/rates.csv"),
        ({"command": "true", "args": [f"--rates={folder}/my data/rates.csv"]}, "my data/rates.csv"),
        ({"command": "ls .", "args": ["my data"]}, "my data/rates.csv"),
        ({"command": "python3 $(SCRIPT)", "runtimeEnvironment": variable}, "model.py"),
    ]:
        pipeline.define(template("memo", dispatch=MEMOIZED, **spec))
        succeed(pipeline, first := pipeline.submit("memo"))

        edit(folder / "unrelated.py")
        assert reused(pipeline) == first, spec
        edit(folder / name)
        assert reused(pipeline) is None, spec


@pytest.mark.parametrize("is_launched_first", [False, True])
def test_a_result_is_not_reused_if_its_script_was_edited_and_put_back_meanwhile(
    pipeline, folder, is_launched_first
):
    pipeline.define(template("memo", "exec sleep 600 # helpers.py", dispatch=MEMOIZED))
    run_id = pipeline.submit("memo")
    if is_launched_first:
        pipeline.advance()

    (folder / "helpers.py").write_text("other code")
    pipeline.advance()
    succeed(pipeline, run_id)
    (folder / "helpers.py").write_text("")

    assert reused(pipeline) is None


@pytest.mark.parametrize("is_the_same_folder", [True, False])
def test_a_result_is_reused_only_if_the_worker_had_the_files_that_the_server_sees(
    pipeline, folder, monkeypatch, is_the_same_folder
):
    pipeline.define(template("memo", "exec sleep 600 # main.py", dispatch=MEMOIZED))
    run_id = pipeline.submit("memo")

    with monkeypatch.context() as worker:
        worker.chdir(folder if is_the_same_folder else folder / "package")
        pipeline.advance()
    succeed(pipeline, run_id)

    assert reused(pipeline) == (run_id if is_the_same_folder else None)


def test_a_folder_that_is_too_large_to_look_through_prevents_reuse(pipeline, folder, monkeypatch):
    monkeypatch.setattr(local_files, "MAX_FOLDER_ENTRIES", 1)
    pipeline.define(template("memo", "ls package", dispatch=MEMOIZED))
    succeed(pipeline, first := pipeline.submit("memo"))

    assert reused(pipeline) is None
    assert "It is not memoized, because Nexus cannot tell the version of package." in pipeline.history(first)


@pytest.fixture
def record(pipeline):
    """Record two clusters, as a server knows them when it cannot read their Secrets and ConfigMaps."""
    for name in ("east", "west"):
        pipeline.database.write(leases.take, leases.lease_name(name), "us", math.inf)
        pipeline.database.write(shard_queries.register, ShardTerms(name, 10), name, is_synced=True)
        pipeline.database.write(shard_queries.set_problem, name, None)
    mapped = {"mappedEnvironmentVariables": [{"configMapRef": {"name": "settings"}}]}
    pipeline.define(template("memo", dispatch=MEMOIZED, runtimeEnvironment=mapped))

    def record(sync_status, shards=("east", "west")):
        for shard in shards:
            pipeline.database.write(sync_statuses.record, shard, {SETTINGS: sync_status})

    record(SyncStatus(State.CURRENT, "1"))
    return record


def test_a_result_is_reused_only_while_the_version_of_its_config_map_is_known_and_the_same(pipeline, record):
    succeed(pipeline, first := pipeline.submit("memo"))
    assert reused(pipeline) == first

    for doubt in (SyncStatus(State.CURRENT, "2"), SyncStatus(State.OWN), SyncStatus(State.UNVERIFIED), None):
        record(doubt, ["west"])
        succeed(pipeline, pipeline.submit("memo"))
        assert reused(pipeline) is None, doubt
    pipeline.database.write(shard_queries.set_problem, "west", "no answer")
    assert reused(pipeline) == first

    record(SyncStatus(State.CURRENT, "2"))
    assert reused(pipeline) is None


def test_a_result_from_a_shard_that_had_another_version_is_not_reused(pipeline, record):
    run = pipeline.run(pipeline.submit("memo"))

    record(SyncStatus(State.OWN), ["west"])
    withdraw_outdated_memos(pipeline.context, ShardTerms("west", 10), [run])
    succeed(pipeline, run.id)
    record(SyncStatus(State.CURRENT, "1"))

    assert reused(pipeline) is None
