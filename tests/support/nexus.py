"""The real `nexus` command, as a server process and as a client."""

import json
import logging
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from tests.support import migrated
from tests.support.api import Api
from tests.support.forked import Forked
from tests.support.processes import eventually, free_ports

NEXUS = Path(sys.executable).with_name("nexus")
COMMON_SETTINGS = {}  # Every command gets these variables. A fixture adds one with `monkeypatch.setitem`.
# Test servers speak plain HTTP, and loading the machine's certificate authorities would slow each start.
NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

_log = logging.getLogger(__name__)
_log.setLevel(logging.INFO)


def clean_environment(**variables):
    """Return an environment that leads to no real server, cloud account or telemetry collector."""
    foreign = ("NEXUS_", "AWS_", "KUBE", "OTEL_", "DD_", "DATADOG", "AZURE_", "GOOGLE_", "CELERY_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # Each of the many processes would compile all afresh.
    search_path = f"{NEXUS.parent}{os.pathsep}{os.environ['PATH']}"
    return kept | {"PATH": search_path, "AWS_EC2_METADATA_DISABLED": "true", **COMMON_SETTINGS, **variables}


def nexus(*arguments, program=None, environment=None, cwd=None, input="", timeout=120):
    """Run the command in a forked process. A `program`, such as `NEXUS`, is started afresh instead."""
    command, variables = (
        [str(word) for word in (program or NEXUS, *arguments)],
        clean_environment(**environment or {}),
    )
    if program:
        options = {"cwd": cwd, "input": input, "timeout": timeout}
        return subprocess.run(command, capture_output=True, text=True, env=variables, **options)
    with tempfile.TemporaryDirectory() as folder:
        streams = {name: Path(folder, name) for name in ("stdin", "stdout", "stderr")}
        streams["stdin"].write_text(input)
        process = Forked(command, env=variables, cwd=cwd, **streams)
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(
            command, code, streams["stdout"].read_text(), streams["stderr"].read_text()
        )


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def end_local_jobs(folder):
    """Stop a local shard's Jobs, which outlive their server by design."""
    for path in folder.glob("jobs/*/status.json"):
        with suppress(ProcessLookupError, FileNotFoundError):
            status = json.loads(path.read_text())
            if not status.get("ended"):
                os.kill(status["runner"], signal.SIGTERM)


class Process:
    """`nexus serve` or `nexus worker`. Those that have the same folder share their data."""

    def __init__(self, folder, name, arguments, port, program=None, environment=None):
        self.folder = folder
        self.data = folder / "data"
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx2.Client(base_url=self.url, timeout=120, trust_env=False, verify=NO_AUTHORITIES)
        self.log_path = folder / f"{name}.log"
        self._program = program
        self._arguments = [arguments[0], "--data", self.data, *arguments[1:]]
        self._environment = clean_environment(**environment or {})

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__(BaseException)
            raise
        return self

    def __exit__(self, kind=None, *_):
        self.http.close()
        self.stop()
        for folder in self.data.glob("local*"):
            end_local_jobs(folder)
        # pytest shows every level beside a failure. Elsewhere, only a warning is printed.
        _log.log(logging.WARNING if kind else logging.INFO, "%s\n%s", self.log_path.name, self.log[-6000:])

    def start(self):
        command = [str(word) for word in (self._program or NEXUS, *self._arguments)]
        where = {"env": self._environment, "cwd": self.folder}
        with self.log_path.open("a") as log:
            if self._program:
                self.process = subprocess.Popen(command, stdout=log, stderr=log, **where)
            else:
                self.process = Forked(command, stdout=self.log_path, stderr=self.log_path, **where)
        eventually(self._answers, 90, self.log_path.stem)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @property
    def log(self):
        return self.log_path.read_text()

    def _answers(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx2.TransportError):
            return self.http.get("/healthz").is_success


class Worker(Process):
    def __init__(self, folder, *flags, name="worker", **options):
        (port,) = free_ports(1)
        super().__init__(folder, name, ["worker", "--health-port", port, *flags], port, **options)

    @property
    def health(self):
        return self.http.get("/healthz").json()

    @property
    def leases(self):
        return {name.partition("(")[2][:-1] for name in self.health["secondsSinceProgress"] if "(" in name}


class Server(Process, Api):
    def __init__(self, folder, *flags, name="server", port=None, is_new=False, **options):
        """A forked server is given a migrated database, unless it `is_new` and so has to make its own."""
        port = port or free_ports(1)[0]
        super().__init__(folder, name, ["serve", "--port", port, *flags], port, **options)
        if not (is_new or self._program or "--database-url" in flags or self.data.exists()):
            self.data.mkdir(mode=0o700, parents=True)
            migrated.sqlite_file(self.data / "nexus.db")

    def new_token(self, name, *flags):
        where = (
            self._arguments[self._arguments.index("--database-url") :][:2]
            if "--database-url" in self._arguments
            else []
        )
        done = nexus("token", "create", name, "--data", self.data, *where, *flags)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def sign_in(self):
        self.http.headers.update(bearer(token := self.new_token("admin", "--role", "operator")))
        return token

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)

    def cli(self, *arguments, **options):
        return nexus(*arguments, program=self._program, environment={"NEXUS_URL": self.url}, **options)

    def variables_of(self, run_id):
        """Return the environment that a run of the template `hold` has written down."""
        path = self.folder / "templates" / f"{run_id}.env"
        eventually(path.exists)
        return dict(line.partition("=")[::2] for line in path.read_text().splitlines())
