"""From an `Authorization` header to a caller."""

import asyncio
import time

from nexus import credentials
from nexus.access import tokens as api_tokens
from nexus.access.rights import Caller, inherited
from nexus.api.auth.oidc import Provider
from nexus.errors import Forbidden, Unauthenticated
from nexus.runtime.context import Context
from nexus.service.reports import attempt_has_ended
from nexus.store.queries import runs
from nexus.store.queries.fleet import tokens

MAX_HEADER_BYTES = 32 << 10
MAX_REMEMBERED = 1000


class Authenticator:
    """Used from one event loop. Requests that bear one token within a second share one check of it."""

    def __init__(self, context: Context, provider: Provider | None) -> None:
        self._context = context
        self._provider = provider
        self._checks: dict[bytes, asyncio.Future[Caller]] = {}
        self._forget_at = 0.0

    async def caller_of(self, header: bytes) -> Caller:
        if (now := time.monotonic()) > self._forget_at or len(self._checks) > MAX_REMEMBERED:
            self._checks, self._forget_at = {}, now + api_tokens.TRUST_SECONDS
        if (check := self._checks.get(header)) is None:
            token = _bearer_token(header)
            if token.startswith(credentials.TOKEN_PREFIX):  # Not shared: it must end with its attempt.
                return await asyncio.to_thread(self._attempt, token)
            check = self._checks[header] = asyncio.ensure_future(asyncio.to_thread(self._holder, token))
        return check.result() if check.done() else await asyncio.shield(check)

    def _holder(self, text: str) -> Caller:
        database = self._context.database
        if self._provider and not text.startswith(api_tokens.PREFIX):
            return self._provider.caller_of(text)
        token = database.read(tokens.find, api_tokens.digest_of(text))
        if token is None:
            raise Unauthenticated("The token is not one that this installation has issued.")
        if lapse := token.lapse(database.clock()):
            raise Unauthenticated(f"The token {lapse}.")
        return token.caller

    def _attempt(self, token: str) -> Caller:
        try:
            attempt = self._context.credentials.attempt_of_token(token)
        except Forbidden as error:
            raise Unauthenticated(str(error)) from None
        run = self._context.database.read(runs.get, attempt.run_id)
        if run is None or not run.is_live(attempt):
            raise attempt_has_ended(attempt)
        return Caller(run.submitted_by, inherited(run.delegated_grants), attempt)


def _bearer_token(header: bytes) -> str:
    if len(header) > MAX_HEADER_BYTES:
        raise Unauthenticated(f"The Authorization header is longer than {MAX_HEADER_BYTES:,} bytes.")
    scheme, _, token = header.decode("latin-1").partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise Unauthenticated(
            "This needs a token: give --token or NEXUS_TOKEN, or the header `Authorization: Bearer TOKEN`. "
            "An operator makes one with `nexus token create`."
        )
    return token.strip()
