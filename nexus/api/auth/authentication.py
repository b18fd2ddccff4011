"""Finds the caller to whom an `Authorization` header belongs."""

import asyncio
import time

from nexus import credentials
from nexus.access import tokens as api_tokens
from nexus.access.rights import Caller
from nexus.api.auth.login import TOKEN_PREFIX as SESSION_PREFIX
from nexus.api.auth.login import Login
from nexus.api.auth.oidc import Provider
from nexus.errors import Unauthenticated
from nexus.runtime.context import Context
from nexus.service.authentication import caller_of_api_token, caller_of_attempt_token

MAX_HEADER_BYTES = 32 << 10
MAX_REMEMBERED = 1000


class Authenticator:
    """Authenticates requests, from one event loop.

    Requests that bear the same token within a second share one check of it.
    """

    def __init__(self, context: Context, provider: Provider | None, login: Login | None = None) -> None:
        self._context = context
        self._provider = provider
        self._login = login
        self._checks: dict[bytes, asyncio.Future[Caller]] = {}
        self._forget_at = 0.0

    async def caller_of(self, header: bytes) -> Caller:
        if (now := time.monotonic()) > self._forget_at or len(self._checks) > MAX_REMEMBERED:
            self._checks, self._forget_at = {}, now + api_tokens.TRUST_SECONDS
        if (check := self._checks.get(header)) is None:
            token = _bearer_token(header, bool(self._login))
            # This check is not shared, because the token must stop working when its attempt ends.
            if token.startswith(credentials.TOKEN_PREFIX):
                return await asyncio.to_thread(caller_of_attempt_token, self._context, token)
            check = self._checks[header] = asyncio.ensure_future(asyncio.to_thread(self._holder, token))
        return check.result() if check.done() else await asyncio.shield(check)

    def _holder(self, text: str) -> Caller:
        if self._login and text.startswith(SESSION_PREFIX):
            return self._login.caller_of(text)
        if self._provider and not text.startswith(api_tokens.PREFIX):
            return self._provider.caller_of(text)
        return caller_of_api_token(self._context, text)


def _bearer_token(header: bytes, has_login: bool) -> str:
    if len(header) > MAX_HEADER_BYTES:
        raise Unauthenticated(f"The Authorization header is longer than {MAX_HEADER_BYTES:,} bytes.")
    scheme, _, token = header.decode("latin-1").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        if has_login:
            raise Unauthenticated("Sign in with `nexus login`, or give a token by --token or NEXUS_TOKEN.")
        raise Unauthenticated(
            "This needs a token: give --token or NEXUS_TOKEN, or the header `Authorization: Bearer TOKEN`. "
            "An operator makes one with `nexus token create`."
        )
    return token.strip()
