"""A worker's health, judged by the progress of its duties."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import socket

import msgspec

from nexus.workers.routine import Routine


class Health(msgspec.Struct, rename="camel"):
    stalled: list[str]  # Stuck in one step. A restart would help.
    failing: list[str]  # Their steps keep failing, as when the database is down.
    hears_nudges: bool
    seconds_since_progress: dict[str, float]


def health_of(routines: Sequence[Routine], hears_nudges: bool) -> Health:
    ages = {routine.name: round(time.monotonic() - routine.succeeded_at, 1) for routine in routines}
    return Health(
        stalled=[routine.name for routine in routines if routine.is_stalled],
        failing=[routine.name for routine in routines if routine.is_failing],
        hears_nudges=hears_nudges,
        seconds_since_progress=ages,
    )


@contextmanager
def serving_health(listener: socket, current: Callable[[], Health]) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            health = current()
            faults = {"/healthz": health.stalled, "/readyz": health.stalled + health.failing}.get(self.path)
            if faults is None:
                return self.send_error(404)
            self.send_response(503 if faults else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(msgspec.json.encode(health))
            return None

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, name="health", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
