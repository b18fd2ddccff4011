"""OpenAPI for routes whose bodies msgspec reads and writes, and which FastAPI therefore cannot see."""

from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.responses import PlainTextResponse, Response

from nexus.api.responses import Problem

# These are the named schemas that the routes refer to.
COMPONENTS: dict[str, Any] = {}


def _content(kind: Any, media_type: str = "application/json") -> dict[str, Any]:
    if kind is bytes:
        return {"*/*": {"schema": {"type": "string", "format": "binary"}}}
    (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    COMPONENTS.update(components)
    return {media_type: {"schema": schema}}


PROBLEMS: dict[int | str, dict[str, Any]] = {
    "default": {"description": "An error.", "content": _content(Problem, "application/problem+json")}
}
TEXT_ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {"description": "An error.", "content": _content(str, "text/plain")}
}


def empty(
    status: int, body: Any = None, body_required: bool = True, parameters: Sequence[dict[str, Any]] = ()
) -> dict[str, Any]:
    """Return the arguments for the decorator of a route whose response has no body."""
    extra: dict[str, Any] = {"parameters": list(parameters)} if parameters else {}
    if body:
        extra["requestBody"] = {"required": body_required, "content": _content(body)}
    return {"status_code": status, "response_class": Response, "openapi_extra": extra}


def documented(reply: Any, status: int = 200, **request: Any) -> dict[str, Any]:
    return empty(status, **request) | {"responses": {status: {"content": _content(reply)}}}


def streamed(*media_types: str, **request: Any) -> dict[str, Any]:
    content = {media_type: {"schema": {"type": "string"}} for media_type in media_types}
    return empty(200, **request) | {"responses": {200: {"content": content}}}


def text(**request: Any) -> dict[str, Any]:
    return empty(200, **request) | {"response_class": PlainTextResponse}
