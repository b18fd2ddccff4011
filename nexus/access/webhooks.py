"""The rules for a webhook's address. Only spellings that every URL parser reads the same way are accepted."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from nexus.errors import InvalidRequest

MAX_ADDRESS = 2000

_ADDRESS = re.compile(
    r"(https?)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?(/[\w.~!$&'()*+,=:@%/-]*)?(\?[!$-~]*)?",
    re.ASCII | re.IGNORECASE,
)
# A server might decode or resolve these into a path outside the prefix.
_ESCAPE = re.compile(r"/\.\.?(/|$)|%(2e|2f|5c|25)", re.IGNORECASE)


class Address(NamedTuple):
    origin: str
    path: str

    def is_under(self, prefix: "Address") -> bool:
        return self.origin == prefix.origin and f"{self.path}/".startswith(prefix.path.rstrip("/") + "/")


def parse_address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text)
    if not match or _ESCAPE.search(match[4] or "") or int(match[3] or 0) > 65535:
        raise ValueError("must look like https://HOST[:PORT]/PATH, with no user name, fragment or `..`")
    scheme = match[1].lower()
    port = int(match[3] or (443 if scheme == "https" else 80))
    return Address(f"{scheme}://{match[2].lower()}:{port}", match[4] or "")


def prefix_of(webhook: str, prefixes: Iterable[str]) -> str:
    """Return the longest prefix that covers the webhook.

    No error repeats the address, which may hold a secret.
    """
    try:
        address = parse_address(webhook)
    except ValueError as error:
        raise InvalidRequest(f"`webhook` {error}.") from None
    covering = [prefix for prefix in prefixes if address.is_under(parse_address(prefix))]
    if not covering:
        raise InvalidRequest("`webhook` is under none of the addresses that --webhook-prefixes allows.")
    return max(covering, key=lambda prefix: len(parse_address(prefix).path))
