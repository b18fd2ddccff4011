"""A run's files. Their bytes are *contents*, each stored once under its SHA-256."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

MAX_FILES = 1000  # A run may have so many among its parameters, and as many outputs.
MAX_FILE_BYTES = 50 * 10**9  # S3 takes 10,000 parts, and ours have 5 MiB.
SHA256_PATTERN = "^[0-9a-f]{64}$"

Sha256 = Annotated[str, Meta(pattern=SHA256_PATTERN, max_length=64)]


class FileKind(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    CHECKPOINT = "checkpoint"
    CODE = "code"


class Attachment(Struct, frozen=True, gc=False):
    kind: FileKind
    name: str
    sha256: str


class Content(Struct, frozen=True):
    sha256: str
    size: int
    key: str  # Each upload has a key of its own, so that no deletion can remove a later upload's object.


class StoredFile(Struct, frozen=True):
    kind: FileKind
    name: str
    sha256: str
    size: int


def not_uploaded(name: str) -> str:
    return f"The file {name} is not among those that you have uploaded or may read. Upload it first."
