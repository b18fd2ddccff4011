"""The first code that every request meets."""

from collections.abc import Awaitable, Callable
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from nexus.api.headers import headers_of
from nexus.api.responses import EXPECTED_ERRORS, error_response
from nexus.api.services import SCOPE_KEY, Services
from nexus.errors import Forbidden, InvalidRequest
from nexus.settings import is_loopback

Endpoint = Callable[[Request], Awaitable[Response]]


class OwnAddresses:
    """Keeps web pages out of a loopback server, which trusts whoever can connect.

    A page can send requests here, which carry its `Origin`; or it can point a name of its own at
    127.0.0.1 and read the answers too, which shows in `Host`.
    """

    def __init__(self, public_url: str, port: int) -> None:
        self._public = urlsplit(public_url)
        self._port = port
        self.check = lru_cache(maxsize=64)(self._check)

    def _check(self, *headers: bytes | None) -> None:
        host, origin = (None if value is None else value.decode("latin-1") for value in headers)
        try:
            if host is not None and not self._is_ours(urlsplit(f"//{host}").hostname):
                raise Forbidden(f"The Host '{host}' is not this server. If it should be, set --public-url.")
            if origin is not None:
                page = urlsplit(origin)
                is_same_port = page.netloc in (host, self._public.netloc) or page.port == self._port
                if not (self._is_ours(page.hostname) and is_same_port):
                    raise Forbidden(f"Requests from the Origin '{origin}' are refused.")
        except ValueError:
            raise Forbidden("The Host or Origin header is malformed.") from None

    def _is_ours(self, hostname: str | None) -> bool:
        return hostname is not None and (hostname == self._public.hostname or is_loopback(hostname))


class Gate:
    """Applies the checks that hold for all routes, then serves `hot_posts` itself and the rest through `app`.

    The framework's middleware and routing would cost as much as all else in accepting a run.
    """

    def __init__(
        self,
        app: ASGIApp,
        services: Services,
        own_addresses: OwnAddresses | None,
        hot_posts: dict[str, Endpoint],
    ) -> None:
        self._app = app
        self._services = services
        self._own_addresses = own_addresses
        self._hot_posts = [(compile_path(path)[0], endpoint) for path, endpoint in hot_posts.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SCOPE_KEY] = self._services
        request = Request(scope, receive)
        try:
            self._check(request)
            endpoint = self._hot_endpoint(scope)
            handler = await endpoint(request) if endpoint else self._app
        except EXPECTED_ERRORS as error:
            handler = await error_response(request, error)
            # Its frames hold the body, and a cycle through them would keep that until a collection.
            error.__traceback__ = None
        await handler(scope, receive, send)

    def _check(self, request: Request) -> None:
        if self._own_addresses:
            headers = headers_of(request)
            self._own_addresses.check(headers.get(b"host"), headers.get(b"origin"))
        if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
            raise InvalidRequest("The address contains a NUL character.")

    def _hot_endpoint(self, scope: Scope) -> Endpoint | None:
        if scope["method"] == "POST":
            for pattern, endpoint in self._hot_posts:
                if match := pattern.fullmatch(scope["path"]):
                    scope["path_params"] = match.groupdict()
                    return endpoint
        return None
