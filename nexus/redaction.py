"""Takes credentials out of text that others will read: logs, errors and manifests."""

import re

MASK = "[redacted]"

_OUR_TOKEN = re.compile(r"nxa\.\w{8}\.[\w-]{36}\.\d{1,9}\.[\w-]+|nxt\.\w{12}\.[\w-]+", re.ASCII)
_JWT = re.compile(r"(?<![\w-])eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+", re.ASCII)
_IN_ADDRESS = re.compile(r"(://[^\s/:@]{0,255}:)[^\s/]{1,1024}(?=@)|([?&](?:sig|password)=)[^\s&\"'\\]+")


def without_our_tokens(text: str) -> str:
    """For an address that must go on working, and in which a JWT may be someone else's signature."""
    return _OUR_TOKEN.sub(MASK, text)


def without_tokens(text: str) -> str:
    return _JWT.sub(MASK, without_our_tokens(text))


def without_credentials(text: str) -> str:
    """Also without the passwords and signatures of addresses."""
    return _IN_ADDRESS.sub(rf"\1\2{MASK}", without_tokens(text))
