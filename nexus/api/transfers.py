"""Streams a file from a request to the object store, and from there to a response, in bounded memory."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import PurePosixPath
from typing import TypeVar
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from nexus.api.bodies import MIN_PROGRESS_BYTES, MORE_TO_COME, STALL_SECONDS
from nexus.api.responses import INERT
from nexus.api.services import services_of
from nexus.api.slots import MAX_UPLOADS, LongCall
from nexus.errors import InvalidRequest, NotFound, TooLarge, Unavailable
from nexus.runs.files import Content

T = TypeVar("T")

CHUNK_BYTES = 1 << 20
HELD_BYTES = 32 << 20  # About this much of a large upload is in memory at once.
IMAGE_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
}

_THREADS = ThreadPoolExecutor(MAX_UPLOADS, "upload")


class Incoming:
    """A file in a request's body. Make it before any check, so that a refusal waits for the body's end."""

    def __init__(self, request: Request) -> None:
        request.scope[MORE_TO_COME] = True
        self._request = request
        self._pieces = request.stream()
        self._size = 0
        self._check_size(int(request.headers.get("content-length", 0)))

    async def pass_to(self, store: Callable[[Iterable[bytes]], T], caller: str | None) -> T:
        """Call `store` in a thread. It gets the next chunk only when it asks, which slows the sender."""
        services, loop = services_of(self._request), asyncio.get_running_loop()
        memory = services.context.memory
        with memory.hold(min(CHUNK_BYTES, memory.capacity), "An upload"):
            first = await self._next_chunk()
            if not self._request.scope[MORE_TO_COME]:
                return await asyncio.to_thread(store, [first])

        def chunks() -> Iterator[bytes]:
            yield first
            while self._request.scope[MORE_TO_COME]:
                yield asyncio.run_coroutine_threadsafe(self._next_chunk(), loop).result(2 * STALL_SECONDS)

        with (
            services.slots.hold(LongCall.UPLOAD, caller),
            memory.hold(min(HELD_BYTES, memory.capacity // 4), "An upload"),
        ):
            return await loop.run_in_executor(_THREADS, store, chunks())

    async def _next_chunk(self) -> bytes:
        chunk, is_slow_at = bytearray(), time.monotonic() + 1
        try:
            async with asyncio.timeout(STALL_SECONDS):
                while len(chunk) < (MIN_PROGRESS_BYTES if time.monotonic() > is_slow_at else CHUNK_BYTES):
                    if (piece := await anext(self._pieces, None)) is None:
                        self._request.scope[MORE_TO_COME] = False
                        break
                    chunk += piece
        except TimeoutError:
            raise InvalidRequest(f"Hardly any more of the file arrived for {STALL_SECONDS} s.") from None
        self._size += len(chunk)
        self._check_size(self._size)
        return bytes(chunk)

    def _check_size(self, size: int) -> None:
        if size > (limit := services_of(self._request).bodies.max_file):
            raise TooLarge(f"The file is larger than the server's --max-file-size of {limit:,} bytes.")


def file_response(request: Request, content: Content, name: str = "") -> Response:
    """`Range: bytes=N-` resumes a download. Any other range is ignored, as HTTP allows."""
    asked = re.fullmatch(r"bytes=(\d{1,18})-", request.headers.get("range", ""))
    start = int(asked[1]) if asked and int(asked[1]) < content.size else 0
    path = PurePosixPath(name)
    headers = INERT | {
        "Content-Type": IMAGE_TYPES.get(path.suffix.lower(), "application/octet-stream"),
        "Content-Length": str(content.size - start),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.name or content.sha256)}",
        "ETag": f'"{content.sha256}"',
    }
    if start:
        headers["Content-Range"] = f"bytes {start}-{content.size - 1}/{content.size}"
    chunks = services_of(request).context.objects.get(content.key, start)
    try:
        first = next(chunks, b"")  # It is read now, while a failure can still become an error status.
    except Unavailable as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise NotFound(f"The object store has lost the file with the digest {content.sha256}.") from None
        raise
    return StreamingResponse(chain([first], chunks), 206 if start else 200, headers)
