"""API tokens. Only a digest of each is kept."""

import getpass
import hashlib
import os
import re
import secrets
import socket

from msgspec import Struct

from nexus.access.rights import Caller, Grant
from nexus.runs.records import timestamp

PREFIX = "nxt."
NAME = re.compile(r"[A-Za-z0-9][\w.@+-]{0,99}", re.ASCII)
# A server trusts what it last read of a token for this long.
TRUST_SECONDS = 1
USE_PRECISION_SECONDS = 60


class ApiToken(Struct, frozen=True):
    id: str
    name: str  # Tokens of one name are one caller, so that a token can be replaced.
    grant: Grant
    created_at: float
    expires_at: float | None = None
    revoked_at: float | None = None
    created_by: str | None = None
    used_at: float | None = None

    @property
    def caller(self) -> Caller:
        return Caller(f"token:{self.name}", (self.grant,))

    def lapse(self, now: float) -> str | None:
        """Return why the token no longer works, or None if it still does."""
        if self.revoked_at is not None:
            return f"was revoked at {timestamp(self.revoked_at)}"
        if self.expires_at is not None and self.expires_at <= now:
            return f"expired at {timestamp(self.expires_at)}"
        return None


def local_user() -> str:
    """Name whoever runs a command that works on the database itself, and so shows no token."""
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        user = str(os.getuid())
    return f"user:{user}@{socket.gethostname()}"


def mint() -> tuple[str, str]:
    """Return a new token's id and its text."""
    token_id = secrets.token_hex(6)
    return token_id, f"{PREFIX}{token_id}.{secrets.token_urlsafe(32)}"


def digest_of(text: str) -> str:
    """Hash a token. A fast hash is enough, because the text has 256 random bits and cannot be guessed."""
    return hashlib.sha256(text.encode()).hexdigest()
