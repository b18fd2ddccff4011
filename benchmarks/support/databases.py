"""Makes empty databases of either kind, which sync every commit to a real disk."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.servers import postgresql

KINDS = ("sqlite", "postgresql")


@contextmanager
def folder_on_disk() -> Iterator[Path]:
    """The usual temporary folder is avoided, because it may be in memory and make every sync free."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


class Databases(ExitStack):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind, self._numbers = kind, itertools.count()

    def __enter__(self) -> "Databases":
        self.folder = self.enter_context(folder_on_disk())
        self._server = self.enter_context(postgresql(durable=True)) if self._kind == "postgresql" else None
        return self

    def new_url(self) -> str:
        if self._server:
            return str(self.enter_context(self._server.database()))
        return f"sqlite:///{self.folder}/{next(self._numbers)}.db"
