"""Takes credentials out of text that others will read: logs, errors and manifests."""

import re

MASK = "[redacted]"

_TOKEN = re.compile(
    r"nxa\.\w{8}\.[\w-]{36}\.\d{1,9}\.[\w-]+"  # An attempt's.
    r"|nxt\.\w{12}\.[\w-]+"  # An API token.
    r"|(?<![\w-])eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+",  # A JWT.
    re.ASCII,
)
_IN_ADDRESS = re.compile(r"(://[^\s/:@]{0,255}:)[^\s/]{1,1024}(?=@)|([?&](?:sig|password)=)[^\s&\"'\\]+")


def without_tokens(text: str) -> str:
    return _TOKEN.sub(MASK, text)


def without_credentials(text: str) -> str:
    """Also without the passwords and signatures of addresses."""
    return _IN_ADDRESS.sub(rf"\1\2{MASK}", without_tokens(text))
