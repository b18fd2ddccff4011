"""Calls the server, blocking or not. Every call is safe to repeat, and is repeated through an outage."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

import httpx2
import msgspec
import tenacity

from nexus.access.sessions import Session
from nexus.client.errors import Refused
from nexus.client.logins import SavedLogin
from nexus.client.private import PrivateServer
from nexus.errors import NexusError, Unavailable
from nexus.loopback import direct_mounts
from nexus.runner import identity
from nexus.runner.data.files import File, first_bytes

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8080"
TIMEOUT = httpx2.Timeout(120, connect=5, pool=None)
UPLOAD_TIMEOUT = httpx2.Timeout(900, connect=5, pool=None)  # Storing many GB takes long after the last byte.
PATIENCE_SECONDS = 120
RECONNECT_SECONDS = 0.5
MAX_RETRY_AFTER_SECONDS = 3600

_TRANSIENT_STATUSES = (429, 502, 503, 504)


class Call(msgspec.Struct):
    method: str
    path: str
    query: dict[str, Any] = {}
    body: bytes | None = None
    headers: dict[str, str] = {}
    upload: Path | None = None  # This file is streamed as the body.


# A plan is what a client method does, written once for the blocking and the asyncio client. It yields calls
# and is sent their answers. A number that it yields is a pause, in seconds. A function is work that blocks,
# and the plan is sent its value.
Plan = Generator[Call | float | Callable[[], object], Any, T]


class _Busy(Unavailable):
    retry_after = 0.0


class _Problem(msgspec.Struct):
    detail: str
    errors: list[dict[str, Any]] = []


class BaseTransport:
    _http: httpx2.Client | httpx2.AsyncClient

    def __init__(self, url: str | None, token: str | None, patience: float, folder: Path | None) -> None:
        """With a `folder`, the server is that folder's private one."""
        self._reopen = partial(Transport, url, token, patience, folder)
        self._private = PrivateServer(folder) if folder else None
        if self._private:
            url, token = self._private.connect()
        url = url or os.environ.get("NEXUS_URL") or DEFAULT_URL
        self.url = url if "://" in url else f"http://{url}"
        self.patience = patience
        # On a runner, a client that was made on import must act for whichever run is being executed.
        self._follows_run = token is None and "NEXUS_FUNCTION" in os.environ
        has_token = token is not None or os.environ.get("NEXUS_TOKEN")
        self._login = None if has_token else SavedLogin.find(self.url)
        token = (os.environ.get("NEXUS_TOKEN", "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise NexusError(
                "--token or NEXUS_TOKEN holds more than a token, such as a line of other output."
            )
        try:
            base, direct = httpx2.URL(self.url), direct_mounts(self.url)
        except (httpx2.InvalidURL, ValueError) as error:
            raise NexusError(f"--url or NEXUS_URL is not usable: {error}") from None
        proxies = getproxies()
        is_proxied = proxies.keys() & {base.scheme, "all"} and not (direct or proxy_bypass(base.host))
        self._route = f"{self.url} through the proxy that the environment names" if is_proxied else self.url
        self._options: dict[str, Any] = {
            "base_url": base,
            "headers": {"Authorization": f"Bearer {token}"} if token else {},
            "timeout": TIMEOUT,
            "mounts": direct,
            "limits": httpx2.Limits(max_connections=None),  # Each wait holds a connection.
            # Only HTTPS needs the machine's certificate authorities, which take longer to load than a call.
            "verify": base.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        }

    def prepare_to_run_code(self) -> None:
        self._reconnect(to_run_code=True)

    def _reconnect(self, *, to_run_code: bool = False) -> None:
        if self._private:
            self.url, token = self._private.connect(to_run_code=to_run_code)
            self._http.base_url, self._http.headers["Authorization"] = httpx2.URL(self.url), f"Bearer {token}"

    def stored_file(self, run_id: str, sha256: str, name: str) -> File:
        """Return a run's file.

        It has a connection of its own, so it can be read after the client is closed.
        """
        return File.stored(
            sha256, name, partial(_read_file, self._reopen, f"/api/v1/runs/{run_id}/files/{sha256}")
        )

    def _request(self, call: Call, read: Callable[[Path, int], Any]) -> httpx2.Request:
        query = {name: value for name, value in call.query.items() if value is not None}
        headers = {"Content-Type": "application/json"} if call.body else {}
        if self._follows_run:
            identity.refresh()
        if self._follows_run and (token := os.environ.get("NEXUS_TOKEN")):
            headers["Authorization"] = f"Bearer {token}"
        elif self._login and self._login.token:
            headers["Authorization"] = f"Bearer {self._login.token}"
        content, timeout = call.body, TIMEOUT
        if call.upload:
            headers["Content-Length"] = str(size := call.upload.stat().st_size)
            content, timeout = read(call.upload, size), UPLOAD_TIMEOUT
        return self._http.build_request(
            call.method,
            call.path,
            params=query or None,
            content=content,
            headers=headers | call.headers,
            timeout=timeout,
        )

    def _renew_login(self) -> None:
        def refresh(refresh_token: str) -> Session:
            call = Call(
                "POST", "/api/v1/login/refresh", body=msgspec.json.encode({"refreshToken": refresh_token})
            )
            with closing(Transport(self.url, "", patience=0)) as anonymous:
                return msgspec.json.decode(anonymous.send(call).content, type=Session)

        assert self._login
        self._login.renew(refresh)

    def _retry_options(self, patience: float | None) -> dict[str, Any]:
        give_up = tenacity.stop_before_delay(self.patience if patience is None else patience)
        return {
            "retry": tenacity.retry_if_exception_type(Unavailable),
            "wait": _pause,
            "stop": give_up,
            "reraise": True,
        }

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TransportError as error:
            self._reconnect()  # A private server is started again if it has died.
            raise Unavailable(
                f"Cannot reach {self._route} ({error}). Is `nexus serve` running there?"
            ) from None

    def _refusal(self, response: httpx2.Response) -> NexusError:
        try:
            problem = msgspec.json.decode(response.content, type=_Problem)
        except msgspec.DecodeError:
            is_ours = response.headers.get("content-type", "").startswith("text/plain") and response.text
            problem = _Problem(
                is_ours or f"{self._route} answered {response.status_code} {response.reason_phrase}."
            )
        if response.status_code not in _TRANSIENT_STATUSES:
            return Refused(
                problem.detail,
                response.status_code,
                {each["index"]: each["detail"] for each in problem.errors},
            )
        busy, asked = _Busy(problem.detail), response.headers.get("retry-after", "")
        busy.retry_after = min(int(asked), MAX_RETRY_AFTER_SECONDS) if asked.isdecimal() else 0
        return busy


class Transport(BaseTransport):
    _http: httpx2.Client

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        patience: float = PATIENCE_SECONDS,
        folder: Path | None = None,
    ) -> None:
        super().__init__(url, token, patience, folder)
        self._http = httpx2.Client(**self._options)

    def run(self, plan: Plan[T]) -> T:
        answer: Any = None
        while True:
            try:
                step = plan.throw(answer) if isinstance(answer, Refused) else plan.send(answer)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            try:
                work = partial(self.send, step) if isinstance(step, Call) else step
                answer = work() if callable(work) else time.sleep(work)  # type: ignore[func-returns-value]
            except Refused as refusal:
                answer = refusal

    def send(self, call: Call, patience: float | None = None, *, stream: bool = False) -> httpx2.Response:
        def once() -> httpx2.Response:
            if self._login and self._login.is_due:
                self._renew_login()
            with self._translating_errors():
                response = self._http.send(self._request(call, _chunks), stream=stream)
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                return response

        return tenacity.Retrying(**self._retry_options(patience))(once)

    def download(self, call: Call) -> Iterator[bytes]:
        with self._translating_errors(), closing(self.send(call, stream=True)) as response:
            yield from response.iter_bytes()

    def events(self, call: Call) -> Iterator[Any]:
        """Yield each event's data until `end`.

        A stream that is closed or broken is resumed where it stopped.
        """
        while True:
            with closing(self.send(call, stream=True)) as response, suppress(httpx2.TransportError):
                for event in _event_source(response):
                    call.headers = {"Last-Event-ID": event.id}
                    if event.event == "end":
                        return
                    if event.data:
                        yield event.json()
            time.sleep(RECONNECT_SECONDS)

    def close(self) -> None:
        self._http.close()
        if self._private:
            self._private.close()


class AsyncTransport(BaseTransport):
    _http: httpx2.AsyncClient

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        patience: float = PATIENCE_SECONDS,
        folder: Path | None = None,
    ) -> None:
        super().__init__(url, token, patience, folder)
        self._http = httpx2.AsyncClient(**self._options)

    async def run(self, plan: Plan[T]) -> T:
        answer: Any = None
        while True:
            try:
                step = plan.throw(answer) if isinstance(answer, Refused) else plan.send(answer)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            try:
                if isinstance(step, Call):
                    answer = await self.send(step)
                else:
                    answer = await (asyncio.to_thread(step) if callable(step) else asyncio.sleep(step))
            except Refused as refusal:
                answer = refusal

    async def send(self, call: Call, *, stream: bool = False) -> httpx2.Response:
        async def once() -> httpx2.Response:
            if self._login and self._login.is_due:
                await asyncio.to_thread(self._renew_login)
            with self._translating_errors():
                response = await self._http.send(self._request(call, _chunks_in_thread), stream=stream)
                if not response.is_success:
                    await response.aread()
                    raise self._refusal(response)
                return response

        return await tenacity.AsyncRetrying(**self._retry_options(None))(once)

    async def events(self, call: Call) -> AsyncIterator[Any]:
        while True:
            async with aclosing(await self.send(call, stream=True)) as response:
                with suppress(httpx2.TransportError):
                    async for event in _event_source(response):
                        call.headers = {"Last-Event-ID": event.id}
                        if event.event == "end":
                            return
                        if event.data:
                            yield event.json()
            await asyncio.sleep(RECONNECT_SECONDS)

    async def close(self) -> None:
        await self._http.aclose()
        if self._private:
            self._private.close()


def _read_file(connect: Callable[[], Transport], path: str) -> Iterator[bytes]:
    """Yield a file's bytes, and resume after a break. A try that brings nothing new ends the download."""
    position = 0
    with closing(connect()) as transport:
        while True:
            start = position
            try:
                for chunk in transport.download(Call("GET", path, headers={"Range": f"bytes={start}-"})):
                    position += len(chunk)
                    yield chunk
                return
            except Unavailable:
                if position == start:
                    raise


def _chunks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        try:
            yield from first_bytes(file, size)
        except ValueError as error:
            raise NexusError(f"{error}.") from None


async def _chunks_in_thread(path: Path, size: int) -> AsyncIterator[bytes]:
    chunks = _chunks(path, size)
    while chunk := await asyncio.to_thread(next, chunks, b""):
        yield chunk


def _event_source(response: httpx2.Response) -> httpx2.EventSource:
    """Check the content type first.

    The library takes a wrong one for a connection error, which we would retry for ever.
    """
    if not response.headers.get("content-type", "").startswith("text/event-stream"):
        raise NexusError(f"{response.url.host} did not answer with a stream of events.")
    return httpx2.EventSource(response)


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.retry_after if isinstance(error, _Busy) else 0
    return max(asked, tenacity.wait_exponential_jitter(multiplier=0.25, max=2, jitter=0.25)(state))
