"""Indexes a request's headers once, because Starlette searches them anew for every lookup."""

from starlette.requests import Request

_SCOPE_KEY = "nexus.headers"


def headers_of(request: Request) -> dict[bytes, bytes]:
    """Return the request's headers by their lower-case names."""
    scope = request.scope
    headers: dict[bytes, bytes] = scope.get(_SCOPE_KEY) or scope.setdefault(
        _SCOPE_KEY, dict(scope["headers"])
    )
    return headers
