import base64
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest

from nexus.api.auth import oidc
from nexus.errors import Unauthenticated, Unavailable
from nexus.settings import Settings
from tests.server.conftest import write_templates
from tests.support.identity import AUDIENCE, IdentityServer, new_key
from tests.support.nexus import Server, bearer
from tests.support.processes import eventually

ROLES = "{admins: operator, planners: {role: submitter, algorithms: [echo]}, auditors: viewer}"
ADMIN = {"realm": {"groups": ["admins"]}}


@pytest.fixture(scope="module")
def server(identity, tmp_path_factory):
    folder = tmp_path_factory.mktemp("oidc")
    variables = {
        "NEXUS_OIDC_ISSUER": identity.issuer,
        "NEXUS_OIDC_AUDIENCE": AUDIENCE,
        "NEXUS_OIDC_ROLES": ROLES,
    }
    flags = ["--oidc-roles-claim", "realm.groups", "--log-level", "debug"]
    with Server(
        folder, "--templates", write_templates(folder / "templates"), *flags, environment=variables
    ) as server:
        yield server
    assert [words for words in ("Traceback", "eyJ", "[redacted]") if words in server.log] == []


def list_runs(server, token):
    return server.http.get("/api/v1/runs", headers=bearer(token))


def test_groups_become_roles_and_add_up(server, identity):
    def outcomes(*groups):
        headers = bearer(identity.token(realm={"groups": [*groups, {"odd": 1}]}))
        posts = [
            server.http.post("/api/v1/runs", json={"algorithm": name}, headers=headers)
            for name in ("echo", "silent")
        ]
        return [answer.status_code for answer in (*posts, server.http.get("/metrics", headers=headers))]

    assert outcomes("admins") == [202, 202, 200]
    assert outcomes("planners") == [202, 403, 403]
    assert outcomes("planners", "auditors") == [202, 403, 200]
    assert outcomes("operator") == [403, 403, 403]
    assert {run["submittedBy"] for run in list_runs(server, identity.token(**ADMIN)).json()["items"]} == {
        "oidc:u-17"
    }
    assert list_runs(server, server.new_token("ci")).status_code == 200


def test_a_token_without_an_audience_must_be_for_our_client(server, identity):
    tokens = [
        identity.token(aud=audience, client_id=client, **ADMIN)
        for audience, client in ((None, AUDIENCE), (None, "other"), (None, None), ("other", AUDIENCE))
    ]

    assert [list_runs(server, token).status_code for token in tokens] == [200, 401, 401, 401]


@pytest.mark.parametrize(
    ("name", "claims"),
    [
        ("https://example.com/roles", {"https://example.com/roles": ["a"]}),
        (
            "resource_access.nexus.example.com.roles",
            {"resource_access": {"nexus.example.com": {"roles": ["a"]}}},
        ),
        (
            "https://example.com/claims.roles",
            {"https://example": {}, "https://example.com/claims": {"roles": ["a"]}},
        ),
    ],
)
def test_a_name_at_any_level_of_a_claim_may_hold_dots(name, claims):
    assert oidc._claim(claims, name) == ["a"]


def test_bad_tokens_are_refused_with_the_cause(server, identity):
    claims, kid = identity.claims(**ADMIN), {"kid": "first"}
    head, _, signature = identity.token().split(".")
    promoted = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    bad = {
        "expired": identity.token(exp=int(time.time()) - 10, **ADMIN),
        "not yet valid": identity.token(nbf=int(time.time()) + 600, **ADMIN),
        'missing the "exp"': identity.token(exp=None, **ADMIN),
        "Audience doesn't match": identity.token(aud="another-api", **ADMIN),
        'missing the "aud"': identity.token(aud=None, **ADMIN),
        "Invalid issuer": identity.token(iss=identity.issuer + "2", **ADMIN),
        "no usable name": identity.token(sub="a\0b", **ADMIN),
        "Signature verification failed": f"{head}.{promoted}.{signature}",
        "verification failed": jwt.encode(claims, new_key("RS256"), "RS256", headers=kid),
        "alg value is not allowed": jwt.encode(claims, None, "none", headers=kid),
        "not allowed": jwt.encode(claims, "k" * 32, "HS256", headers=kid),
        "not signed with a key": jwt.encode(claims, new_key("ES256"), "ES256", headers={"kid": "strange"}),
        "segments": "nonsense",
    }

    for cause, token in bad.items():
        answer = list_runs(server, token)
        assert (answer.status_code, cause in answer.json()["detail"]) == (401, True), answer.text


def test_a_new_key_is_taken_up_without_a_restart(server, identity):
    assert list_runs(server, identity.token(**ADMIN)).is_success
    identity.keys["second"] = ("ES256", new_key("ES256"))

    eventually(lambda: list_runs(server, identity.token("second", **ADMIN)).is_success)


@pytest.fixture
def provider():
    with IdentityServer() as identity:
        flags = {"oidc_issuer": identity.issuer, "oidc_audience": AUDIENCE, "oidc_roles": {"*": "viewer"}}
        provider = oidc.Provider(Settings.load(flags | {"oidc_private_issuer": True}, None))
        provider.identity = identity
        yield provider


def test_a_withdrawn_key_stops_working_but_an_outage_withdraws_none(provider, monkeypatch):
    identity, old = provider.identity, provider.identity.token()
    assert str(provider.caller_of(old)) == "oidc:u-17 (viewer)"
    for period in ("KEYS_SECONDS", "REFETCH_SECONDS"):
        monkeypatch.setattr(oidc, period, 0)
    identity.keys, identity.is_down = {"next": ("ES256", new_key("ES256"))}, True

    assert provider.caller_of(old).name == "oidc:u-17"
    with pytest.raises(Unavailable, match="503"):
        provider.caller_of(identity.token("next"))

    identity.is_down = False
    with pytest.raises(Unauthenticated):
        provider.caller_of(old)
    assert provider.caller_of(identity.token("next")).name == "oidc:u-17"


def test_unknown_keys_do_not_each_cause_a_fetch(provider, monkeypatch):
    monkeypatch.setattr(oidc, "REFETCH_SECONDS", 600)
    key = new_key("ES256")

    for number in range(20):
        with pytest.raises(Unauthenticated):
            provider.caller_of(jwt.encode({}, key, "ES256", headers={"kid": str(number)}))

    assert provider.identity.key_fetches == 1


def test_only_a_few_requests_wait_for_a_provider_that_hangs(provider, monkeypatch):
    monkeypatch.setattr(oidc, "FETCH_SECONDS", 600)
    provider.identity.answering.clear()

    with ThreadPoolExecutor(20) as pool:
        checks = [pool.submit(provider.caller_of, provider.identity.token()) for _ in range(20)]
        try:
            eventually(lambda: sum(check.done() for check in checks) == 20 - oidc.MAX_WAITING)
        finally:
            provider.identity.answering.set()

    assert Counter(type(check.exception()) for check in checks) == {Unavailable: 12, type(None): 8}
