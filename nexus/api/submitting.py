"""What the two submission routes share."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct
from starlette.requests import Request

from nexus.access.rights import ANYONE
from nexus.api.bodies import Upload, decode
from nexus.api.headers import headers_of
from nexus.api.policy import caller_of
from nexus.api.services import services_of
from nexus.credentials import TOKEN_PREFIX
from nexus.errors import InvalidRequest
from nexus.pipeline.intake import Submission

T = TypeVar("T", bound=Struct)

MAX_IDEMPOTENCY_KEY = 255

IDEMPOTENCY_KEY: dict[str, Any] = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "The same key and request give the same run.",
    "schema": {"type": "string", "minLength": 1, "maxLength": MAX_IDEMPOTENCY_KEY},
}


async def accept(request: Request, kind: type[T], as_submission: Callable[[T], Submission]) -> str:
    services, headers = services_of(request), headers_of(request)
    caller = caller_of(request)
    if services.rate_limit:
        services.rate_limit.admit(caller.name, time.monotonic())
    key = headers[b"idempotency-key"].decode("latin-1") if b"idempotency-key" in headers else None
    if key is not None and not 0 < len(key) <= MAX_IDEMPOTENCY_KEY:
        raise InvalidRequest(f"The Idempotency-Key must have 1 to {MAX_IDEMPOTENCY_KEY} characters.")
    spawner = caller.attempt
    if caller is ANYONE:  # Any other token than an attempt's is meant for a proxy in front of us.
        token = headers.get(b"authorization", b"").decode("latin-1").rpartition(" ")[2]
        if token.startswith(TOKEN_PREFIX):
            spawner = services.context.credentials.attempt_of_token(token)
    with Upload(services.bodies, request) as upload:
        return await services.intake.submit(
            as_submission(decode(await upload.read(), kind)), key, spawner, caller
        )
