"""Renders server-sent events."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from fastapi import Query, Request
from fastapi.sse import format_sse_event
from starlette.responses import StreamingResponse

from nexus.api.responses import INERT
from nexus.errors import InvalidRequest, NotFound, Unavailable

MEDIA_TYPE = "text/event-stream"
MAX_SECONDS = 300  # The caller's token is checked again when the caller reconnects.
QUIET_SECONDS = 15  # Proxies close a connection that stays silent.

Duration = Annotated[float, Query(ge=0, le=MAX_SECONDS, description="Seconds until the stream is closed.")]
LAST_EVENT_ID: dict[str, Any] = {
    "name": "Last-Event-ID",
    "in": "header",
    "description": "Go on after this event. `0-0` is before the first.",
    "schema": {"type": "string"},
}

Position = tuple[int, int]


def position_of(request: Request) -> Position | None:
    if not (text := request.headers.get("last-event-id")):
        return None
    if not (match := re.fullmatch("([0-9]{1,18})-([0-9]{1,18})", text)):
        raise InvalidRequest("Last-Event-ID is not the id of an event from this server.")
    return int(match[1]), int(match[2])


def frame(position: Position, data: object = None, event: str | None = None) -> bytes:
    """Encode one event.

    An event without data only advances the reader's position, and keeps the connection open.
    """
    text = None if data is None else msgspec.json.encode(data).decode()
    return format_sse_event(data_str=text, event=event, id=f"{position[0]}-{position[1]}")


def stream_response(frames: AsyncIterator[bytes]) -> StreamingResponse:
    async def until_error() -> AsyncIterator[bytes]:
        with suppress(Unavailable, NotFound):  # The reader reconnects, and then gets an error status.
            async for each in frames:
                yield each

    return StreamingResponse(
        until_error(), media_type=MEDIA_TYPE, headers=INERT | {"X-Accel-Buffering": "no"}
    )
