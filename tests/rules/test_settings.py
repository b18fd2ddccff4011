import os

import pytest

from nexus.errors import SetupError
from nexus.settings import Settings
from nexus.settings.sources import unknown_variables


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "port: 1\nmax-pending: 1\nlocal_slots: 1"),
        ("c.toml", "port=1\nmax-pending=1\nlocal_slots=1"),
    ],
)
def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch, name, text):
    (tmp_path / name).write_text(text)
    monkeypatch.setenv("NEXUS_PORT", "2")
    monkeypatch.setenv("NEXUS_MAX_PENDING", "2")

    settings = Settings.load({"port": "3", "max_body_size": "2MiB"}, tmp_path / name)

    assert (settings.port, settings.max_pending, settings.local_slots) == (3, 2, 1)
    assert settings.max_body_size == 2 << 20


def test_a_bad_value_names_its_flag_and_variable(monkeypatch):
    monkeypatch.setenv("NEXUS_PORT", "tcp://10.0.0.1:8080")

    with pytest.raises(SetupError, match=r"--port \(NEXUS_PORT\)"):
        Settings.load({}, None)


def test_a_misspelt_key_names_the_nearest(tmp_path):
    (tmp_path / "c.yaml").write_text("max-pendng: 1")

    with pytest.raises(SetupError, match="Did you mean 'max_pending'"):
        Settings.load({}, tmp_path / "c.yaml")


def test_the_file_is_read_as_helm_and_people_write_it(tmp_path):
    (tmp_path / "c.yaml").write_text("max-body-size: 2.097152e+06\t# from Helm\nmax-pending: 1e3")

    settings = Settings.load({}, tmp_path / "c.yaml")

    assert (settings.max_body_size, settings.max_pending) == (2 << 20, 1000)


def test_only_variables_that_nothing_reads_are_unknown(monkeypatch):
    of_services = ["SERVICE_HOST", "PORT_80_TCP", "API_SERVICE_HOST", "API_PORT", "API_PORT_80_TCP_ADDR"]
    names = [*of_services, "URL", "TOKEN", "CONFIG", "_CASSANDRA", "max_pending", "REDIS_PORT", "DATABSE_URL"]
    monkeypatch.setattr(os, "environ", {f"NEXUS_{name}": "hunter2" for name in names})

    assert unknown_variables(Settings.model_fields) == [
        "NEXUS_DATABSE_URL is not a setting, and is ignored. The nearest is NEXUS_DATABASE_URL.",
        "NEXUS_REDIS_PORT is not a setting, and is ignored. The nearest is NEXUS_REDIS_URL.",
    ]
