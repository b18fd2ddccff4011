"""HTTP calls from a runner to the server."""

from __future__ import annotations

import base64
import http.client
import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from .data.files import CHUNK_BYTES, first_bytes

TIMEOUT_SECONDS = 20  # This is on top of the time for which a request asks the server to wait.
PATIENCE_SECONDS = 3600
RETRY_SECONDS = 0.5
STORE_SECONDS = 900  # After the last byte of a large file, the server may take this long to store it.

_TRANSIENT_STATUSES = (408, 429)


class Refused(Exception):
    """The server has turned the request down, and repeating it will not help."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"The server answered {status}: {message}")
        self.status = status


class Connection:
    """A connection that is kept open between calls, which `urllib` does not offer."""

    def __init__(self, url: str) -> None:
        target = urlsplit(url)
        kind = http.client.HTTPSConnection if target.scheme == "https" else http.client.HTTPConnection
        self._path = target._replace(scheme="", netloc="").geturl()
        self._headers: dict[str, str] = {}
        address = "" if proxy_bypass(target.netloc) else getproxies().get(target.scheme, "")
        proxy = urlsplit(address if "://" in address else f"//{address}")
        self._http = kind(proxy.netloc.rpartition("@")[2] or target.netloc)
        if proxy.username:
            login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            self._headers["Proxy-Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        if address and target.scheme == "https":
            self._http.set_tunnel(target.netloc, headers=self._headers)
            self._headers = {}
        elif address:
            self._path = url

    def call(
        self,
        method: str,
        body: bytes | IO[bytes] | None = None,
        content_type: str = "application/json",
        wait: float = 0,
    ) -> tuple[bytes, str]:
        """Return the reply's body and type. An `OSError` means that the call may work later."""
        headers = {"Content-Type": content_type}
        content: Iterator[bytes] | bytes | None
        if body is None or isinstance(body, bytes):
            content = body
        else:
            headers["Content-Length"] = str(size := body.seek(0, os.SEEK_END))
            content = first_bytes(body, size)
        with self._reply(method, content, headers, wait) as response:
            return response.read(), response.headers.get("content-type", "")

    def stream(self, start: int) -> Iterator[bytes]:
        with self._reply("GET", None, {"Range": f"bytes={start}-"} if start else {}, 0) as response:
            while chunk := response.read(CHUNK_BYTES):
                yield chunk
            if response.length:  # A body that is read in pieces ends early without an error.
                raise OSError("the connection was closed early")

    @contextmanager
    def _reply(
        self, method: str, body: Iterator[bytes] | bytes | None, headers: dict[str, str], wait: float
    ) -> Iterator[http.client.HTTPResponse]:
        self._http.timeout = TIMEOUT_SECONDS + wait
        if self._http.sock:
            self._http.sock.settimeout(self._http.timeout)
        try:
            # A refusal may come before a long body has been sent, and can still be read.
            with suppress(BrokenPipeError, ConnectionResetError):
                self._http.request(method, self._path, body, {**self._headers, **headers})
            response = self._http.getresponse()
            if response.status < 300:
                yield response
                return
            message = response.read()[:1000].decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            self._http.close()
            raise OSError(str(error) or type(error).__name__) from None
        if response.status >= 500 or response.status in _TRANSIENT_STATUSES:
            raise OSError(f"the server answered {response.status}")
        raise Refused(response.status, message)

    def interrupt(self) -> None:
        """End the call that another thread is making."""
        if sock := self._http.sock:
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self) -> None:
        self._http.close()


def call_patiently(
    method: str, url: str, body: bytes | IO[bytes] | None = None, content_type: str = "application/json"
) -> tuple[bytes, str]:
    """Make one call, and repeat it through an outage of the server."""
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    with closing(Connection(url)) as connection:
        while True:
            try:
                return connection.call(method, body, content_type, STORE_SECONDS * (method == "PUT"))
            except OSError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(RETRY_SECONDS)


def download(url: str) -> Iterator[bytes]:
    """Yield a file's bytes. After a break, go on from where it happened."""
    position, give_up_at = 0, time.monotonic() + PATIENCE_SECONDS
    with closing(Connection(url)) as connection:
        while True:
            try:
                for chunk in connection.stream(position):
                    position, give_up_at = position + len(chunk), time.monotonic() + PATIENCE_SECONDS
                    yield chunk
                return
            except OSError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(RETRY_SECONDS)
