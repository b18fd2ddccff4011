"""Signs people in at the identity provider, by an authorization code with PKCE.

The console or the command holds the verifier and the refresh token, so a server stores nothing and any server
can finish what another began. Many providers give access tokens that only they can read, and no ID token at
a refresh. So a person gets a token of ours, which lasts no longer than the provider's.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx2
import jwt

from nexus.access.rights import Caller
from nexus.access.sessions import Authorization, Session
from nexus.api.auth.oidc import Provider
from nexus.credentials import Credentials
from nexus.errors import Forbidden, InvalidRequest, Unauthenticated, Unavailable
from nexus.outgoing import client_options
from nexus.settings import Settings
from nexus.settings.values import is_private_channel

TOKEN_PREFIX = "nxs."
CALL_SECONDS = 10
USUAL_SECONDS = 3600  # A session's token lasts this long if the provider does not say how long its own does.
MAX_SECONDS = 24 * 3600
RENEWABLE_SECONDS = 900  # Only a renewal notices that a person's rights were withdrawn.


class Login:
    def __init__(self, settings: Settings, provider: Provider, credentials: Credentials) -> None:
        self._settings = settings
        self._provider = provider
        self._credentials = credentials

    async def begin(self, redirect_uri: str) -> Authorization:
        if not is_private_channel(redirect_uri):
            raise InvalidRequest("Signing in needs https, or an address on this machine.")
        verifier, nonce = secrets.token_urlsafe(48), secrets.token_urlsafe(16)
        async with self._client() as (client, discovery):
            url, state = client.create_authorization_url(
                _endpoint(discovery, "authorization"),
                code_verifier=verifier,
                nonce=nonce,
                redirect_uri=redirect_uri,
                scope=self._scopes(discovery),
            )
        return Authorization(url, state, verifier, nonce, redirect_uri)

    async def finish(self, code: str, verifier: str, nonce: str, redirect_uri: str) -> Session:
        async with self._client() as (client, discovery):
            tokens = await client.fetch_token(
                _endpoint(discovery, "token"),
                grant_type="authorization_code",
                code=code,
                code_verifier=verifier,
                redirect_uri=redirect_uri,
            )
        if "id_token" not in tokens:
            raise Unauthenticated(
                "The identity provider gave no ID token. `--oidc-scopes` must include openid."
            )
        claims = await asyncio.to_thread(
            self._provider.claims_of, tokens["id_token"], self._settings.oidc_client_id
        )
        if claims.get("nonce") != nonce:
            raise Unauthenticated("The identity provider answered another sign-in than this one.")
        return await asyncio.to_thread(self._session, tokens, claims)

    async def refresh(self, refresh_token: str) -> Session:
        """The person's groups are read afresh, so a role that was withdrawn ends here."""
        async with self._client() as (client, discovery):
            tokens = await client.refresh_token(_endpoint(discovery, "token"), refresh_token=refresh_token)
            if "id_token" in tokens:
                audience = self._settings.oidc_client_id
                claims = await asyncio.to_thread(self._provider.claims_of, tokens["id_token"], audience)
            else:
                claims = (await client.get(_endpoint(discovery, "userinfo"))).raise_for_status().json()
        return await asyncio.to_thread(self._session, {"refresh_token": refresh_token, **tokens}, claims)

    def caller_of(self, token: str) -> Caller:
        for key in self._credentials.session_keys():
            try:
                claims = jwt.decode(
                    token.removeprefix(TOKEN_PREFIX), key, ["HS256"], issuer=self._settings.oidc_issuer
                )
                return self._provider.caller_named(claims["sub"], claims["groups"])
            except jwt.InvalidSignatureError:
                continue
            except jwt.PyJWTError:
                break
        raise Unauthenticated("Your sign-in has ended. Sign in again, as with `nexus login`.")

    def _session(self, tokens: dict[str, Any], claims: dict[str, Any]) -> Session:
        # Keycloak puts roles in the access token only. It came straight from the provider, for this client.
        with suppress(Unauthenticated):
            claims = self._provider.claims_of(tokens.get("access_token", ""), None) | claims
        name, groups = self._provider.identify(claims)
        if not self._provider.caller_named(name, groups).grants:
            claim = self._settings.oidc_roles_claim
            raise Forbidden(
                f"You are signed in as {name}, but nothing in your claim '{claim}' has a role in Nexus."
            )
        longest = RENEWABLE_SECONDS if tokens.get("refresh_token") else MAX_SECONDS
        seconds = min(int(tokens.get("expires_in") or USUAL_SECONDS), longest)
        ours = {
            "iss": self._settings.oidc_issuer,
            "sub": name,
            "groups": groups,
            "exp": int(time.time()) + seconds,
        }
        token = TOKEN_PREFIX + jwt.encode(ours, self._credentials.session_keys()[0], "HS256")
        return Session(token, seconds, tokens.get("refresh_token"))

    def _scopes(self, discovery: dict[str, Any]) -> list[str]:
        """Many providers give a refresh token only for `offline_access`, and others refuse that scope."""
        scopes = self._settings.oidc_scopes.replace(",", " ").split()
        offers_refresh = "offline_access" in discovery.get("scopes_supported", ())
        return list(dict.fromkeys([*scopes, *["offline_access"] * offers_refresh]))

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[tuple[Any, dict[str, Any]]]:
        # Few servers sign people in, and the library is slow to import.
        from authlib.common.errors import AuthlibBaseError
        from authlib.integrations.httpx_client import AsyncOAuth2Client

        settings, discovery = self._settings, await asyncio.to_thread(self._provider.discover)
        methods = discovery.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        method = "client_secret_basic" if "client_secret_basic" in methods else "client_secret_post"
        client = AsyncOAuth2Client(
            settings.oidc_client_id,
            settings.oidc_client_secret,
            token_endpoint_auth_method=method if settings.oidc_client_secret else "none",
            code_challenge_method="S256",
            leeway=0,
            **client_options(),
        )
        try:
            async with asyncio.timeout(CALL_SECONDS), client:
                yield client, discovery
        except AuthlibBaseError as error:
            why = ": ".join(filter(None, (error.error, error.description)))[:300].rstrip(".")
            raise Unauthenticated(f"The identity provider refused the sign-in ({why}).") from None
        except (TimeoutError, httpx2.HTTPError, ValueError) as error:
            raise Unavailable(
                f"The identity provider gave no usable answer ({type(error).__name__})."
            ) from None


def _endpoint(discovery: dict[str, Any], name: str) -> str:
    url = str(discovery.get(f"{name}_endpoint"))
    if not is_private_channel(url):
        raise Unavailable(f"The identity provider has no {name}_endpoint with https.")
    return url
