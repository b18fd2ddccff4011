"""An HTTP proxy before a real API server, for the faults that a healthy one will not produce."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import urllib3

from nexus.placement.cpusets import TOPOLOGIES_PATH


class Call(NamedTuple):
    method: str
    path: str
    at: float

    @property
    def creates_job(self):
        return self.method == "POST" and self.path.endswith("/jobs")

    @property
    def watches_jobs(self):
        return "/jobs?" in self.path and "watch=true" in self.path


class Refusal(NamedTuple):
    status: int
    message: str
    retry_after: int | None = None


LOSE_REPLY = "lose the reply"


class FaultProxy(ThreadingHTTPServer):
    """`fault(call)` may block, and returns None, a `Refusal` or `LOSE_REPLY`."""

    request_queue_size = 128

    def __init__(self, cluster):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cluster = cluster
        self.calls = []
        self.fault = lambda call: None
        self.streams_end = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def write_kubeconfig(self, path):
        document = json.loads(self.cluster.write_kubeconfig(path).read_text())
        document["clusters"][0]["cluster"]["server"] = f"http://127.0.0.1:{self.server_port}"
        path.write_text(json.dumps(document))


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(self.command, self.path, time.monotonic())
        # A kind that is not installed cannot be watched, so this one is asked for at any time.
        # So is the dry run by which a shard is probed.
        if not (self.path.startswith(TOPOLOGIES_PATH) or "dryRun" in self.path):
            self.server.calls.append(call)
        fault = self.server.fault(call)
        with suppress(OSError, urllib3.exceptions.HTTPError):
            if isinstance(fault, Refusal):
                self._answer(fault.status, {"Retry-After": fault.retry_after} if fault.retry_after else {})
                self.wfile.write(json.dumps({"kind": "Status", "message": fault.message}).encode())
                return
            content_type = self.headers.get("Content-Type", "application/json")
            with self.server.cluster.api.stream(self.command, self.path, body or None, content_type) as reply:
                if fault != LOSE_REPLY:
                    self._relay(reply)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *_):
        pass

    def _relay(self, reply):
        self.protocol_version = "HTTP/1.1"
        self._answer(reply.status, {"Transfer-Encoding": "chunked", "Connection": "close"})
        is_watch = "watch=true" in self.path
        while (chunk := reply.read1()) and not (is_watch and self.server.streams_end.is_set()):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
