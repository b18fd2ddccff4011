"""A request's headers, indexed once: Starlette searches them anew for every one that is asked for."""

from starlette.requests import Request

_SCOPE_KEY = "nexus.headers"


def headers_of(request: Request) -> dict[bytes, bytes]:
    """By lower-case name."""
    scope = request.scope
    headers: dict[bytes, bytes] = scope.get(_SCOPE_KEY) or scope.setdefault(
        _SCOPE_KEY, dict(scope["headers"])
    )
    return headers
