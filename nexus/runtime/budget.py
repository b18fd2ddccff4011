"""The memory that all of a server's requests may hold together."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nexus.errors import TooLarge, Unavailable


class MemoryBudget:
    """Used from any thread."""

    def __init__(self, capacity: int = 1 << 30) -> None:
        self.capacity = self._free = capacity
        self._lock = threading.Lock()

    def require_room(self, size: int) -> None:
        if size > self._free:
            raise Unavailable("The server is handling as much data as it can hold.")

    def take(self, size: int) -> None:
        with self._lock:
            self.require_room(size)
            self._free -= size

    def give_back(self, size: int) -> None:
        with self._lock:
            self._free += size

    @contextmanager
    def hold(self, size: int, purpose: str, *, held: int = 0) -> Iterator[None]:
        """`held` is what the same request holds already."""
        if size + held > self.capacity:
            raise TooLarge(
                f"{purpose} would take about {size + held:,} bytes of memory, "
                f"and the server's --max-bytes-in-flight is {self.capacity:,}."
            )
        self.take(size)
        try:
            yield
        finally:
            self.give_back(size)
