"""What the server and a person's client exchange to sign in."""

from msgspec import Struct


class Authorization(Struct, frozen=True, rename="camel"):
    """A sign-in that has begun. The client sends the person to `url`, and keeps the rest."""

    url: str
    state: str
    verifier: str
    nonce: str
    redirect_uri: str


class Session(Struct, frozen=True, rename="camel"):
    token: str
    expires_in: int
    refresh_token: str | None
