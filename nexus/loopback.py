"""The loopback addresses, which must bypass a proxy because the proxy would take them for its own."""

import ipaddress
from urllib.parse import urlsplit

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def direct_mounts(*urls: str) -> dict[str, None]:
    """Return the `mounts` that make an HTTP client ignore `http_proxy` for URLs on this machine."""
    hosts = (urlsplit(url).hostname or "" for url in urls)
    own = (host for host in hosts if is_loopback(host) or host in ("0.0.0.0", "::"))
    return {f"all://[{host}]" if ":" in host else f"all://{host}": None for host in own}
