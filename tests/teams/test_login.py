"""Signing in with a browser, at a provider that runs as a process of its own."""

import base64
import hashlib
import json
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import httpx2
import pytest
from playwright.sync_api import expect

from nexus.access.sessions import Session
from nexus.api.auth.login import RENEWABLE_SECONDS
from nexus.client.logins import SavedLogin
from nexus.errors import Unavailable
from tests.console.conftest import browser  # noqa: F401
from tests.support.manifests import queue, template, write_manifests
from tests.support.nexus import NEXUS, Server, bearer, clean_environment, nexus
from tests.support.processes import Daemons, eventually, free_ports, is_listening
from tests.support.programs import environment_with, run

pytestmark = pytest.mark.slow

TOKEN_SECONDS = 8


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    (port,) = free_ports(1)
    python = environment_with("provider", Path(__file__).with_name("provider-requirements.txt")) / "python"
    with (
        Daemons(tmp_path_factory.mktemp("provider"), env=clean_environment()) as daemons,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        daemons.start(
            "provider", python, "-m", "oidc_provider_mock", "-p", port, "-n", "true", "-e", TOKEN_SECONDS
        )
        daemons.wait_for("the provider", lambda: is_listening(port))
        yield http


@pytest.fixture(scope="module")
def server(provider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("login")
    variables = {
        "NEXUS_OIDC_ISSUER": str(provider.base_url).rstrip("/"),
        "NEXUS_OIDC_AUDIENCE": "nexus",
        "NEXUS_OIDC_CLIENT_ID": "nexus",
        "NEXUS_OIDC_CLIENT_SECRET": "hunter2",
        "NEXUS_OIDC_ROLES": "{platform: operator, planners: {role: submitter, queues: [planning]}}",
    }
    templates = write_manifests(folder / "templates", template("pass"), queue("planning"))
    with Server(folder, "--templates", templates, "--log-level", "debug", environment=variables) as server:
        yield server
    assert [words for words in ("Traceback", "eyJ", "hunter2", "code=") if words in server.log] == []


@pytest.fixture
def page(browser):  # noqa: F811
    with browser.new_context() as context:
        # The provider's page would fetch a style sheet from the internet.
        context.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        yield page
    assert faults == []


def enrol(provider, name, *roles):
    provider.put(f"/users/{name}", json={"roles": roles}).raise_for_status()


def authorize(page, name):
    page.get_by_placeholder("sub").fill(name)
    page.get_by_role("button", name="Authorize").click()


def test_the_console_signs_in_returns_to_its_page_and_stays_signed_in_until_the_provider_says_no(
    page, server, provider
):
    enrol(provider, "planner", "planners")
    with page.expect_response("**/api/v1/login") as begun:
        page.goto(f"{server.url}/#/queues")
    expect(page.get_by_placeholder("sub")).to_be_visible()
    assert (begun.value.status, dict(parse_qsl(urlsplit(page.url).query))["code_challenge_method"]) == (
        200,
        "S256",
    )

    authorize(page, "planner")

    expect(page.get_by_text("oidc:planner (submitter)")).to_be_visible()
    assert page.url == f"{server.url}/#/queues"
    expect(page.get_by_role("link", name="Changes")).to_be_hidden()
    first = page.evaluate("sessionStorage['nexus.token']")
    eventually(
        lambda: (
            page.wait_for_timeout(200)
            or server.http.get("/api/v1/me", headers=bearer(first)).status_code == 401
        )
    )
    page.reload()
    expect(page.get_by_role("cell", name="planning").first).to_be_visible()
    provider.post("/users/planner/revoke-tokens").raise_for_status()
    page.clock.set_system_time(time.time() + RENEWABLE_SECONDS)
    expect(page.get_by_placeholder("sub")).to_be_visible()


def test_a_refusal_or_a_lack_of_roles_is_explained_and_does_not_loop(page, server, provider):
    enrol(provider, "visitor")
    page.goto(server.url)
    page.get_by_role("button", name="Deny").click()
    expect(page.get_by_role("alert")).to_contain_text("The identity provider refused")

    page.get_by_role("button", name="Use your organisation's account").click()
    authorize(page, "visitor")
    expect(page.get_by_role("alert")).to_contain_text("nothing in your claim 'roles' has a role in Nexus")

    page.goto(f"{server.url}/?code=planted&state=planted")
    expect(page.get_by_role("alert")).to_contain_text("not begun in this tab")


def test_the_challenge_is_of_the_verifier_and_a_code_is_good_once_and_for_its_own_sign_in(server, provider):
    enrol(provider, "scripted", "platform")

    def proof():
        begun = server.http.post("/api/v1/login", json={"redirectUri": "http://127.0.0.1:1/callback"}).json()
        digest = base64.urlsafe_b64encode(hashlib.sha256(begun["verifier"].encode()).digest()).decode()
        assert dict(parse_qsl(urlsplit(begun["url"]).query))["code_challenge"] == digest.rstrip("=")
        back = provider.post(begun["url"], data={"sub": "scripted"}).headers["Location"]
        code = dict(parse_qsl(urlsplit(back).query))["code"]
        return {"code": code} | {name: begun[name] for name in ("verifier", "nonce", "redirectUri")}

    good = proof()
    answers = [
        server.http.post("/api/v1/login/token", json=each)
        for each in (proof() | {"nonce": "other"}, good, good)
    ]

    assert [each.status_code for each in answers] == [401, 200, 401]
    token = answers[1].json()["token"]
    assert [
        server.http.get("/api/v1/me", headers=bearer(each)).status_code for each in (token, token[:-4])
    ] == [200, 401]
    assert (
        server.http.post("/api/v1/login", json={"redirectUri": "http://far.example.test/"}).status_code == 400
    )


@pytest.mark.parametrize("is_pasted", [False, True])
def test_the_command_signs_in_for_commands_and_clients_and_renews(
    page, server, provider, tmp_path, is_pasted
):
    enrol(provider, name := f"analyst-{is_pasted}", "planners")
    variables = {"NEXUS_URL": server.url, "XDG_CONFIG_HOME": str(tmp_path)}

    def command(*words):
        return nexus(*words, environment=variables)

    assert "nexus login" in command("list").stderr
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    login = [NEXUS, "login", "--no-browser", "--port", "0"]
    with subprocess.Popen(login, env=clean_environment(**variables), text=True, **pipes) as process:
        try:
            address, pasted = process.stderr.readline().split()[-1], ""
            if is_pasted:
                pasted = f"nonsense\n{provider.post(address, data={'sub': name}).headers['Location']}\n"
            else:
                page.goto(address)
                authorize(page, name)
            said, _ = process.communicate(pasted, 60)
        finally:
            process.kill()
    assert (process.returncode, f"as oidc:{name} (submitter" in said) == (0, True)
    (saved,) = tmp_path.glob("nexus/logins/*.json")
    assert saved.stat().st_mode & 0o077 == 0
    assert (
        json.loads(command("get", command("submit", "pass").stdout.strip(), "--json").stdout)["queue"]
        == "planning"
    )
    if is_pasted:
        assert ("Signed out" in command("logout").stdout, command("list").returncode > 0) == (True, True)
        return

    time.sleep(TOKEN_SECONDS)
    program = "from nexus.client import Client; print(Client().submit('pass').wait().stage)"
    assert run(sys.executable, "-c", program, env=clean_environment(**variables)) == "COMPLETED\n"
    enrol(provider, name)
    login = json.loads(saved.read_text())
    assert login["renew_at"] < time.time() + RENEWABLE_SECONDS
    saved.write_text(json.dumps(login | {"renew_at": 0}))
    assert "has a role in Nexus. Run `nexus login` again." in command("list").stderr


def test_a_saved_token_is_used_through_an_outage_for_as_long_as_it_lasts(tmp_path, monkeypatch):
    def refresh(_):
        raise Unavailable("The provider is down.")

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (login := SavedLogin("http://server")).save(Session("old", 900, "refresh"))
    now = time.time()

    monkeypatch.setattr("nexus.client.logins.time", SimpleNamespace(time=lambda: now + 850))
    login.renew(refresh)
    assert (login.token, login.is_due) == ("old", False)
    monkeypatch.setattr("nexus.client.logins.time", SimpleNamespace(time=lambda: now + 901))
    with pytest.raises(Unavailable):
        login.renew(refresh)
