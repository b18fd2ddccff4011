"""Calls to one API server, in plain dictionaries.

The official client supplies credentials and connections. Its typed models are bypassed, as they
cost ten times as much per watch event and reject fields that a newer cluster may send.
"""

import math
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
import tenacity
import urllib3
from kubernetes import config
from kubernetes.client.api_client import ApiClient
from kubernetes.client.configuration import Configuration
from kubernetes.client.exceptions import ApiException

from nexus.kube.pacing import Pace
from nexus.redaction import without_credentials

Object = dict[str, Any]
Query = Mapping[str, str | int]

CONNECTIONS = 128
CONNECT_SECONDS = 3
READ_SECONDS = 10
PATIENCE_SECONDS = 3
MAX_RETRY_AFTER_SECONDS = 60


class ClusterError(Exception):
    """Its message is stored and shown to callers, and may quote an address from a kubeconfig."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(without_credentials(message))
        self.status = status  # None if there was no answer.
        self.retry_after = retry_after


class Kubelet(NamedTuple):
    """To be called in place of the API server, with the same credentials."""

    url: str
    is_verified: bool


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, ClusterError) and error.status in (None, 401, 429, 500, 502, 503, 504)


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = error.retry_after if isinstance(error, ClusterError) else 0
    return max(asked, tenacity.wait_random_exponential(multiplier=0.1, max=1)(state))


# Not as a decorator, which shares its statistics between threads and fails when they clear them.
_RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_before_delay(PATIENCE_SECONDS) | tenacity.stop_after_attempt(4),
    wait=_pause,
    reraise=True,
)


class Cluster:
    """Without a kubeconfig, the cluster that this process runs in. Nothing is read until the first call."""

    def __init__(
        self, kubeconfig: Path | None, calls_per_second: float = math.inf, *, kubelet: Kubelet | None = None
    ) -> None:
        self._kubelet = kubelet
        self.calls_per_second = calls_per_second
        self._pace = Pace(calls_per_second)
        self._kubeconfig = kubeconfig
        self._lock = threading.Lock()
        self._client: Future[ApiClient] | None = None
        self.last_token = ""

    def call(self, method: str, path: str, query: Query | None = None, body: Object | None = None) -> Object:
        """Repeating a create is safe too: what we create has a fixed name, so a repeat meets a conflict."""

        def call_once() -> Object:
            with self._exchange(method, path, query, body, READ_SECONDS) as response:
                return msgspec.json.decode(response.data, type=Object)

        return _RETRYING(call_once)

    @contextmanager
    def download(self, path: str, query: Query, *, waits: bool) -> Iterator[urllib3.HTTPResponse]:
        """For what the API server fetches from a node: tried once, and a failure is not held against it.

        If it `waits`, the body may pause for any length of time. TCP's keep-alive finds a dead connection.
        """
        self._await_turn()
        with self._open("GET", path, query, None, READ_SECONDS) as response:
            if waits and (socket := getattr(response.connection, "sock", None)):
                socket.settimeout(None)
            yield response

    def stream(self, path: str, query: Query, silence_seconds: float) -> Iterator[Object]:
        with self._exchange("GET", path, query, None, silence_seconds) as response:
            for line in response:
                yield msgspec.json.decode(line, type=Object)

    def connect(self) -> ApiClient:
        """A kubeconfig's credential plugin may hang, so the file is loaded in a thread that can be left."""
        with self._lock:
            if self._client is None or (self._client.done() and self._client.exception()):
                self._client = Future()
                threading.Thread(
                    target=self._load, args=[self._client], name="kubeconfig", daemon=True
                ).start()
            client = self._client
        try:
            return client.result(READ_SECONDS)
        except TimeoutError:
            raise ClusterError(f"the credential plugin of {self._kubeconfig} does not answer") from None
        except ClusterError as error:
            raise ClusterError(str(error)) from None

    def close(self) -> None:
        """The next call reads the kubeconfig again."""
        with self._lock:
            client, self._client = self._client, None
        if client and client.done() and not client.exception():
            client.result().close()

    def _load(self, client: Future[ApiClient]) -> None:
        try:
            client.set_result(ApiClient(self._load_configuration()))
        except Exception as error:
            client.set_exception(error)

    def _load_configuration(self) -> Configuration:
        configuration = Configuration(retries=False, connection_pool_maxsize=CONNECTIONS)
        configuration.keep_alive = True
        try:
            if self._kubeconfig:
                config.load_kube_config(str(self._kubeconfig), None, configuration, persist_config=False)
            else:
                config.load_incluster_config(configuration)
        except config.ConfigException as error:
            raise ClusterError(
                f"cannot load {self._kubeconfig or 'in-cluster credentials'}: {error}"
            ) from None
        except Exception as error:
            # A malformed file raises anything, and a YAML error quotes the line, which may hold a token.
            raise ClusterError(f"{self._kubeconfig} is not a kubeconfig ({type(error).__name__})") from None
        # Unless it has been set, the client searches the environment for a proxy again at every call.
        configuration.proxy = configuration.proxy
        if self._kubelet:
            configuration.verify_ssl, configuration.tls_server_name = self._kubelet.is_verified, None
        return configuration

    def _trimmed(self, authorization: str) -> str:
        """The client keeps the line break that ends a token's file, and the error would quote the token."""
        scheme, _, token = authorization.partition(" ")
        self.last_token = token = token.strip()
        if not (token.isascii() and token.isprintable()):
            self.close()  # The file may be corrected.
            raise ClusterError(f"the token of {self._kubeconfig} is more than one line of plain text")
        return f"{scheme} {token}"

    def _await_turn(self) -> None:
        if not self._pace.await_turn(PATIENCE_SECONDS):
            raise ClusterError(self._pace.trouble, retry_after=PATIENCE_SECONDS)

    @contextmanager
    def _exchange(
        self, method: str, path: str, query: Query | None, body: Object | None, read_seconds: float
    ) -> Iterator[urllib3.HTTPResponse]:
        self._await_turn()
        try:
            with self._open(method, path, query, body, read_seconds) as response:
                self._pace.note_answer()
                yield response
        except ClusterError as error:
            # Not a 500: that is often about one object, as when a webhook fails on it.
            if error.status in (None, 429, 502, 503, 504):
                self._pace.back_off(str(error), error.retry_after)
            raise

    @contextmanager
    def _open(
        self, method: str, path: str, query: Query | None, body: Object | None, read_seconds: float
    ) -> Iterator[urllib3.HTTPResponse]:
        client = self.connect()
        headers = {
            "Accept": "application/json, */*",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
            "User-Agent": "nexus",
        }
        client.update_params_for_auth(headers, [], ["BearerToken"], path, method, None)
        if authorization := headers.get("authorization"):
            headers["authorization"] = self._trimmed(authorization)
        # The client puts the API server's address back into its configuration whenever it reads its token.
        host = self._kubelet.url if self._kubelet else client.configuration.host
        url = host.rstrip("/") + path + (f"?{urlencode(query)}" if query else "")
        try:
            timeout = (CONNECT_SECONDS, read_seconds)
            response = client.call_api(method, url, headers, body, _request_timeout=timeout).response
            with response:
                if response.status == 401:
                    self.close()  # The token may have been rotated on disk.
                if response.status >= 300:
                    raise _refusal(response)
                yield response
        except urllib3.exceptions.HTTPError as error:
            raise ClusterError(f"no answer from {host}: {error.__context__ or error}") from None
        except ApiException as error:  # How the client reports a TLS failure.
            raise ClusterError(" ".join(str(error.reason).split())) from None
        except msgspec.DecodeError:
            raise ClusterError(f"{host} did not answer as an API server does") from None


def _refusal(response: urllib3.HTTPResponse) -> ClusterError:
    try:
        message = str(msgspec.json.decode(response.data, type=Object)["message"])
    except (msgspec.DecodeError, KeyError):
        message = f"HTTP {response.status} {response.reason}"
    if response.status == 429:
        message = f"the cluster asks for fewer calls: {message}"
    retry_after = response.headers.get("Retry-After", "")
    return ClusterError(
        message,
        response.status,
        min(int(retry_after), MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0,
    )
