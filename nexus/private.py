"""The files through which a folder's private server and its clients find each other."""

from msgspec import Struct

DATA = ".nexus/private"
ADDRESS, TOKEN, CLIENTS_LOCK, SERVER_LOCK = "address.json", "token", "clients.lock", "lock"


class Address(Struct, frozen=True):
    url: str
    process: int
    python: str
    release: str
    variables: dict[str, str]
