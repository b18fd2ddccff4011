"""Real PostgreSQL, Redis and S3 servers, each in a scratch folder and on a port of its own."""

import os
import pwd
import signal
import tempfile
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from tests.support.processes import Daemons, free_ports, is_listening
from tests.support.programs import conda, find_or_install, run


class PostgreSQL:
    def __init__(self, port):
        self.port = port

    def url(self, name="postgres"):
        return f"postgresql://nexus@127.0.0.1:{self.port}/{name}"

    def execute(self, statement):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    @contextmanager
    def database(self):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        try:
            yield self.url(name)
        finally:
            self.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def postgresql(*, durable=False):
    debian_folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb = find_or_install("initdb", "postgresql", also_in=debian_folders)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        user = {}
        if os.getuid() == 0:  # It refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        run(
            initdb,
            "data",
            "-U",
            "nexus",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "-N",
            cwd=folder,
            **user,
        )
        server = PostgreSQL(*free_ports(1))
        settings = ["-h", "127.0.0.1", "-p", server.port, "-k", "", "-c", f"fsync={durable}"]

        def answers():
            with suppress(psycopg.OperationalError):
                return server.execute("SELECT 1") is None

        with Daemons(folder, **user) as daemons:
            process = daemons.start("postgres", initdb.with_name("postgres"), "-D", "data", *settings)
            try:
                daemons.wait_for("PostgreSQL", answers)
                yield server
            finally:
                process.send_signal(signal.SIGQUIT)  # Unlike a kill, this also ends its children.
                process.wait()


@contextmanager
def redis():
    """Yields its port."""
    program = find_or_install("redis-server", "redis-server")
    (port,) = free_ports(1)
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        # Debian's is a link to a program that acts by the name that it is called with.
        daemons.start("redis", "redis-server", "--bind", "127.0.0.1", "--port", port, executable=program)
        daemons.wait_for("Redis", lambda: is_listening(port))
        yield port


@contextmanager
def s3():
    """Yields the variables that lead to it. It has one bucket, `nexus`."""
    program = conda("minio", "minio-server") / "minio"
    (port,) = free_ports(1)
    endpoint, key, secret = f"http://127.0.0.1:{port}", "test-key", uuid.uuid4().hex
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        Path(folder, "data/nexus").mkdir(parents=True)
        environment = {"HOME": folder, "MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, **quiet}
        daemons.start("minio", program, "server", "data", "--address", f"127.0.0.1:{port}", env=environment)
        daemons.wait_for(
            "S3", lambda: urllib.request.urlopen(f"{endpoint}/minio/health/cluster").close() is None
        )
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
        }
