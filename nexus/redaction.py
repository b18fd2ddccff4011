"""Takes credentials out of text that others will read: logs, errors and manifests."""

import re

MASK = "[redacted]"

_OUR_TOKEN = re.compile(r"nxa\.\w{8}\.[\w-]{36}\.\d{1,9}\.[\w-]+|nxt\.\w{12}\.[\w-]+", re.ASCII)
_JWT = re.compile(r"(?<![\w-])eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+", re.ASCII)
# A password may hold an `@` or a slash that should have been escaped. A port and a path are no password.
_PASSWORD = re.compile(r"(://[^\s/:\[]{0,255}:)(?!\d{1,5}/)(?:[^\s\"]{1,1024}(?=@))")
_IN_QUERY = re.compile(
    r"([?&][\w-]{0,32}(?:sig|signature|password|token|secret|credential|key)=)[^\s&\"'\\]+", re.IGNORECASE
)
_IN_HEADER = re.compile(r"\b((?:Bearer|Basic) )[\w.~+/=-]{16,}", re.ASCII)


def without_our_tokens(text: str) -> str:
    """For an address that must go on working, and in which a JWT may be someone else's signature."""
    return _OUR_TOKEN.sub(MASK, text)


def without_tokens(text: str) -> str:
    return _JWT.sub(MASK, without_our_tokens(text))


def without_credentials(text: str) -> str:
    """Also without the passwords and signatures of addresses, and the values of `Authorization` headers."""
    text = without_tokens(text)
    for pattern in (_PASSWORD, _IN_QUERY, _IN_HEADER):
        text = pattern.sub(rf"\1{MASK}", text)
    return text
