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


@pytest.mark.parametrize(
    "variables",
    [
        "NEXUS_URL NEXUS_TOKEN NEXUS_CONFIG nexus_max_pending NEXUS__CASSANDRA HOME",
        "NEXUS_SERVICE_HOST NEXUS_PORT_80_TCP NEXUS_API_SERVICE_HOST NEXUS_API_PORT NEXUS_A_PORT_80_TCP",
        "NEXUS_RUN_ID NEXUS_RESULT_URL",
    ],
)
def test_variables_that_something_reads_are_not_unknown(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict.fromkeys(variables.split(), "set"))

    assert unknown_variables(Settings.model_fields) == []


@pytest.mark.parametrize(
    ("variable", "hint"),
    [
        ("NEXUS_DATABSE_URL", " Did you mean NEXUS_DATABASE_URL?"),
        ("NEXUS_TOKN", " Did you mean NEXUS_TOKEN?"),
        ("nexus_config", " Did you mean NEXUS_CONFIG?"),
        ("NEXUS_OIDC_CLIENT_SECRET:hunter2", " Did you mean NEXUS_OIDC_CLIENT_SECRET?"),
        ("NEXUS_AUTHENTICATION", ""),
    ],
)
def test_an_unknown_variable_is_named_without_its_value(monkeypatch, variable, hint):
    monkeypatch.setattr(os, "environ", {variable: "hunter2"})

    assert unknown_variables(Settings.model_fields) == [
        f"{variable.partition(':')[0]} is not a setting, and is ignored.{hint}"
    ]


def test_a_mistyped_variable_is_named_when_its_setting_is_missed(monkeypatch):
    monkeypatch.setenv("NEXUS_OIDC_AUDIANCE", "nexus")

    with pytest.raises(SetupError, match=r"Give all of .*\nNEXUS_OIDC_AUDIANCE .* NEXUS_OIDC_AUDIENCE"):
        Settings.load({"oidc_issuer": "https://example.com", "oidc_roles": "{a: operator}"}, None)
