"""Which code a run brings, and which it has run."""

from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from nexus.runs.files import Attachment, FileKind, Sha256

# Each run of an Executor calls this, with the caller's own function pickled among its parameters.
EXECUTOR_FUNCTION = "nexus_runner.code.pickles:execute"

_Path = Annotated[str, Meta(pattern=r"^[^\x00-\x1f/][^\x00-\x1f]*$(?!\n)", max_length=1000)]


class Version(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    sha256: Annotated[Sha256, Meta(description="The digest of the code's files.")] | None = None
    commit: Annotated[str, Meta(pattern="^[0-9a-f]{40,64}$", max_length=64)] | None = None
    dirty: Annotated[bool, Meta(description="Whether the files differed from the commit.")] | None = None


class Code(Version, frozen=True):
    """Code that is shipped with a run. Its `sha256` is that of an uploaded zip file of its folder."""

    function: Annotated[_Path, Meta(description="The function, as MODULE:NAME.")] | None = None
    paths: Annotated[
        tuple[_Path, ...], Meta(max_length=100, description="Folders within it from which to import.")
    ] = ()
    pickle: Annotated[Sha256, Meta(description="An uploaded zip file with the function, pickled.")] | None = (
        None
    )
    python: (
        Annotated[str, Meta(pattern=r"^3\.[0-9]{1,3}$", description="The version that pickled it.")] | None
    ) = None

    @property
    def attachments(self) -> list[Attachment]:
        parts = {"code.zip": self.sha256, "function.zip": self.pickle}
        return [Attachment(FileKind.CODE, name, sha256) for name, sha256 in parts.items() if sha256]

    @property
    def identity(self) -> str:
        """Return text that is equal for code that does the same. A commit changes no file."""
        return repr((self.sha256, self.function, self.paths, self.pickle))


class WhatRan(Struct, frozen=True, rename="camel", omit_defaults=True):
    function: str | None = None
    sha256: Annotated[
        str | None,
        Meta(description="The digest of the shipped folder or, on a local shard, of the files used."),
    ] = None
    pickle: Annotated[str | None, Meta(description="The digest of the function, if it was pickled.")] = None
    commit: str | None = None
    dirty: Annotated[bool | None, Meta(description="Whether the files differed from the commit.")] = None
    requirements: list[str] = []
    image: Annotated[str | None, Meta(description="The image with its tag, if it ran on a cluster.")] = None
    image_digest: str | None = None


@lru_cache(256)  # The rows of a sweep all have the same code.
def to_show(stored_code: str | None) -> WhatRan:
    """Read stored code leniently, so that one damaged row, or one from a newer release, spoils no list."""
    try:
        return msgspec.json.decode(stored_code or "{}", type=WhatRan)
    except msgspec.DecodeError:
        return WhatRan()


def shipped_function(stored_code: str | None) -> str | None:
    function = to_show(stored_code).function
    return None if function == EXECUTOR_FUNCTION else function
