"""Takes credentials out of text that others will read: logs, errors and manifests."""

import re
from collections.abc import Callable
from typing import Any

MASK = "[redacted]"

_OUR_TOKEN = re.compile(r"nxa\.\w{8}\.[\w-]{36}\.\d{1,9}\.[\w-]+|nxt\.\w{12}\.[\w-]+", re.ASCII)
_JWT = re.compile(r"(?<![\w-])eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+", re.ASCII)
# A password may hold an `@` or a slash that should have been escaped. A port followed by a path is not a
# password.
_PASSWORD = re.compile(r"(://[^\s/:\[]{0,255}:)(?!\d{1,5}/)(?:[^\s\"]{1,1024}(?=@))")
_IN_QUERY = re.compile(
    r"([?&][\w-]{0,32}(?:sig|signature|password|token|secret|credential|key)=)[^\s&\"'\\]+", re.IGNORECASE
)
_IN_HEADER = re.compile(r"\b((?:Bearer|Basic) )[\w.~+/=-]{16,}", re.ASCII)


def without_our_tokens(text: str) -> str:
    """Blank only our own tokens.

    This is for an address that must go on working, in which a JWT may be someone else's signature.
    """
    return _OUR_TOKEN.sub(MASK, text)


def without_tokens(text: str) -> str:
    return _JWT.sub(MASK, without_our_tokens(text))


def without_credentials(text: str) -> str:
    """Blank tokens, the passwords and signatures of addresses, and the values of `Authorization` headers."""
    text = without_tokens(text)
    for pattern in (_PASSWORD, _IN_QUERY, _IN_HEADER):
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def in_each_text(document: Any, redact: Callable[[str], str]) -> Any:
    """Redact a document before it is encoded, because in JSON a match could cut an escape in two."""
    if isinstance(document, dict):
        return {in_each_text(key, redact): in_each_text(value, redact) for key, value in document.items()}
    if isinstance(document, list | tuple):
        return [in_each_text(element, redact) for element in document]
    return redact(document) if isinstance(document, str) else document
