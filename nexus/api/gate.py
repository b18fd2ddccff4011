"""The first code that every request meets: it authenticates the caller and chooses the route."""

import re
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI
from fastapi.routing import iter_route_contexts
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nexus import metrics
from nexus.access.rights import ANYONE
from nexus.api.auth.authentication import Authenticator
from nexus.api.auth.own_addresses import OwnAddresses
from nexus.api.auth.policy import CALLER_KEY, Policy, policy_of
from nexus.api.bodies import MORE_TO_COME
from nexus.api.headers import headers_of
from nexus.api.responses import EXPECTED_ERRORS, error_response
from nexus.api.services import SCOPE_KEY, Services
from nexus.credentials import TOKEN_PREFIX
from nexus.errors import InvalidRequest

Endpoint = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Route:
    name: str
    pattern: re.Pattern[str]
    policy: Policy | None  # The policy is None for a path that has no route, which any caller may be told.
    hot_endpoint: Endpoint | None = None


_NO_ROUTE = Route("unknown", re.compile(""), None)
_V1_UNDER_TOKEN = re.compile(rf"/attempts/({re.escape(TOKEN_PREFIX)}[\w.-]+)/+(algorithm/v1/.*)", re.ASCII)


class Gate:
    """Applies the checks that hold for all routes, then serves `hot` endpoints itself and the rest by `app`.

    The framework's middleware and routing would cost as much as all else in accepting a run, or in
    executing a short one.
    """

    def __init__(
        self,
        app: FastAPI,
        services: Services,
        guard: Authenticator | OwnAddresses | None,
        hot: Collection[Endpoint],
    ) -> None:
        self._app = app
        self._services = services
        self._authenticator = guard if isinstance(guard, Authenticator) else None
        self._own_addresses = guard if isinstance(guard, OwnAddresses) else None
        # The routes keep the framework's patterns and, for those that it serves, its order, because the gate
        # and the framework must choose the same route.
        self._routes: dict[str, list[Route]] = {}
        for declared in iter_route_contexts(app.routes):
            endpoint: Any = declared.endpoint
            path = str(declared.path)
            for method in declared.methods or ():
                self._routes.setdefault(method, []).append(
                    Route(
                        f"{method} {path}",
                        compile_path(path)[0],
                        policy_of(endpoint),
                        endpoint if endpoint in hot else None,
                    )
                )
        self._routes["POST"].sort(key=lambda route: route.hot_endpoint is None)
        self._rewrites = (self._drop_prefix, _move_token_to_header, _drop_last_slash)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        scope[SCOPE_KEY] = self._services
        route = self._route_of(scope)
        for rewrite in self._rewrites if route is _NO_ROUTE else ():
            rewrite(scope)
            if (route := self._route_of(scope)) is not _NO_ROUTE:
                break
        request = Request(scope, receive)
        try:
            self._check(request)
            if scope["path"] == self._services.path_prefix != "":  # The console's addresses are relative.
                await RedirectResponse(f"{scope['path']}/")(scope, receive, send)
                return
            if route.policy is None or route.policy.role:
                caller, header = ANYONE, headers_of(request).get(b"authorization", b"")
                if self._authenticator:
                    caller = await self._authenticator.caller_of(header)
                if route.policy:
                    route.policy.check(caller)
                scope[CALLER_KEY] = caller
            response = await route.hot_endpoint(request) if route.hot_endpoint else None
        except EXPECTED_ERRORS as error:
            # The request may be refused before any of its body was read.
            scope.setdefault(MORE_TO_COME, True)
            response = await error_response(request, error)
            if response.status_code == 401 and self._services.login:
                response.headers["Nexus-Login"] = f"{self._services.path_prefix}/api/v1/login"
            # The traceback's frames hold the body, and a cycle through them would keep it until a garbage
            # collection.
            error.__traceback__ = None
        except Exception:
            metrics.note_request(route.name, 500, time.perf_counter() - began)
            raise
        if response is None:
            await _counted(self._app, route, began)(scope, receive, send)
        else:
            metrics.note_request(route.name, response.status_code, time.perf_counter() - began)
            await response(scope, receive, send)

    def _check(self, request: Request) -> None:
        if self._own_addresses:
            headers = headers_of(request)
            self._own_addresses.check(headers.get(b"host"), headers.get(b"origin"))
        if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
            raise InvalidRequest("The address contains a NUL character.")

    def _drop_prefix(self, scope: Scope) -> None:
        """Remove the public address's path from the request.

        Some proxies remove it themselves, and some pass it on.
        """
        if scope["path"].startswith(f"{self._services.path_prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._services.path_prefix)

    def _route_of(self, scope: Scope) -> Route:
        for route in self._routes.get(scope["method"], ()):
            if match := route.pattern.match(scope["path"]):
                if route.hot_endpoint:
                    scope["path_params"] = match.groupdict()
                return route
        return _NO_ROUTE


def _drop_last_slash(scope: Scope) -> None:
    scope["path"] = scope["path"].removesuffix("/")


def _move_token_to_header(scope: Scope) -> None:
    """Move an attempt's token from the address to a header.

    Older versions of the SDK send no header, so the scheduler's address that they are given holds the token.
    """
    if match := _V1_UNDER_TOKEN.fullmatch(scope["path"]):
        others = [header for header in scope["headers"] if header[0] != b"authorization"]
        scope["headers"] = [*others, (b"authorization", f"Bearer {match[1]}".encode())]
        scope["path"] = f"/{match[2]}"


def _counted(app: ASGIApp, route: Route, began: float) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                metrics.note_request(route.name, message["status"], time.perf_counter() - began)
            await send(message)

        await app(scope, receive, count_and_send)

    return serve
