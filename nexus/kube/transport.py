"""Connection pools that treat certificates and proxies as kubectl does, and give an answer a deadline."""

import http.client
import io
import ipaddress
import socket
import ssl
import time
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies

import urllib3
from kubernetes.client.rest import should_bypass_proxies
from kubernetes.utils.keepalive import tcp_keepalive_socket_options

from nexus.kube.errors import ClusterError

CONNECTIONS = 128


def tls_context(authority: str | None, *, verifies: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=authority)
    # Python 3.13 made strict checks the default. They refuse CAs that kubectl accepts, such as those
    # without key usage. For kubectl, an intermediate CA is also enough to trust.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verifies:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def proxy_from_environment(server: str) -> str | None:
    proxies, address = getproxies(), urlsplit(server)
    is_loopback = address.hostname == "localhost"
    with suppress(ValueError):
        is_loopback = ipaddress.ip_address(address.hostname or "").is_loopback
    if is_loopback or should_bypass_proxies(server, proxies.get("no", "")):
        return None
    return proxies.get(address.scheme)


def open_pools(tls: ssl.SSLContext, server_name: str | None, proxy: str | None) -> urllib3.PoolManager:
    """Open pools in which a request's read timeout covers all of its waits together."""
    options: dict[str, Any] = {
        "ssl_context": tls,
        "cert_reqs": tls.verify_mode,
        "server_hostname": server_name,
        "socket_options": tcp_keepalive_socket_options(),
        "maxsize": CONNECTIONS,
        "retries": False,
    }
    pools = _through(proxy, options) if proxy else urllib3.PoolManager(**options)
    pools.pool_classes_by_scheme = {
        scheme: _with_deadline(pool) for scheme, pool in pools.pool_classes_by_scheme.items()
    }
    return pools


def _through(proxy: str, options: dict[str, Any]) -> urllib3.PoolManager:
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    address = parts.netloc.rpartition("@")[2]
    if parts.scheme in ("socks5", "socks5h"):  # With either scheme, kubectl has the proxy look up names.
        from urllib3.contrib.socks import SOCKSProxyManager

        return SOCKSProxyManager(f"socks5h://{address}", user or None, password or None, **options)
    if parts.scheme not in ("http", "https"):
        raise ClusterError(f"a proxy must be http, https or socks5, and not {parts.scheme}")
    headers = urllib3.make_headers(
        proxy_basic_auth=f"{user}:{password}" if user else None, proxy_basic_auth_encoding="utf-8"
    )
    return urllib3.ProxyManager(
        f"{parts.scheme}://{address}",
        proxy_headers=headers,
        proxy_ssl_context=options["ssl_context"],
        **options,
    )


@cache
def _with_deadline(pool: Any) -> Any:
    connection = type(pool.ConnectionCls.__name__, (pool.ConnectionCls,), {"response_class": _Response})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.fp = io.BufferedReader(_Countdown(self.fp.detach(), sock))


class _Countdown(io.RawIOBase):
    """Takes each wait off the socket's timeout, so that a trickle of bytes cannot keep a call open."""

    def __init__(self, stream: Any, sock: socket.socket) -> None:
        self._stream, self._socket = stream, sock

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        allowed, began = self._socket.gettimeout(), time.monotonic()
        count: int | None = self._stream.readinto(buffer)
        if allowed is not None:
            # A timeout of zero would make the socket non-blocking.
            self._socket.settimeout(max(allowed - (time.monotonic() - began), 1e-6))
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()
