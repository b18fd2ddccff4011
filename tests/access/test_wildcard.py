"""A role for `*` goes to whoever can sign in at the issuer, which at a public one is anybody."""

import pytest

from nexus.access.rights import Role
from nexus.api.auth.oidc import Provider
from nexus.errors import SetupError, Unauthenticated
from nexus.settings import Settings
from tests.support.identity import AUDIENCE


def load(identity, **more):
    usual = {"oidc_issuer": identity.issuer, "oidc_audience": AUDIENCE, "oidc_roles": '{"*": viewer}'}
    return Settings.load(usual | more, None)


@pytest.mark.parametrize("claims", ["{}", "{email_verified: true}", f"{{aud: {AUDIENCE}}}"])
def test_a_wildcard_that_nothing_restricts_is_refused_at_the_start(identity, claims):
    with pytest.raises(SetupError, match=r"--oidc-required-claims .* or --oidc-private-issuer"):
        load(identity, oidc_required_claims=claims)


@pytest.mark.parametrize("claims", ["{hd: ''}", "{hd: []}", "{hd: null}", "hd"])
def test_a_required_claim_needs_a_value(identity, claims):
    with pytest.raises(SetupError, match="must look like"):
        load(identity, oidc_required_claims=claims)


def test_at_a_private_issuer_everyone_gets_the_wildcards_role(identity):
    provider = Provider(load(identity, oidc_private_issuer=True))

    assert provider.caller_of(identity.token()).holds_everywhere(Role.VIEWER)


def test_only_a_token_with_every_required_claim_is_accepted(identity):
    provider = Provider(load(identity, oidc_required_claims="{org.id: [a, b], email_verified: true}"))

    for claims in (
        {"org": {"id": "a"}, "email_verified": True},
        {"org": {"id": ["z", "b"]}, "email_verified": "true"},
    ):
        assert provider.caller_of(identity.token(**claims)).holds_everywhere(Role.VIEWER)
    for claims in (
        {"email_verified": True},
        {"org": {"id": "ab"}, "email_verified": True},
        {"org": {"id": "a"}},
    ):
        with pytest.raises(Unauthenticated, match="lacks the required value"):
            provider.caller_of(identity.token(**claims))
