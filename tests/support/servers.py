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
from redis import Redis as Client

from tests.support.processes import Daemons, free_ports, is_listening
from tests.support.programs import conda, debian, find_or_install, run


class PostgreSQL:
    def __init__(self, daemons, program, durable):
        (self.port,) = free_ports(1)
        self.folder = daemons.folder
        self.programs = program.parent
        self._daemons = daemons
        self._command = [
            program,
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            self.port,
            "-k",
            "",
            "-c",
            f"fsync={durable}",
        ]

    def start(self):
        def answers():
            with suppress(psycopg.OperationalError):
                return self.execute("SELECT 1") is None

        self.process = self._daemons.start("postgres", *self._command)
        self._daemons.wait_for("PostgreSQL", answers)

    def crash(self):
        self.process.send_signal(signal.SIGQUIT)  # Unlike a kill, this also ends its children.
        self.process.wait()

    def stop(self):
        """Stop the server cleanly, so that its standbys get all that it has written."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    def follow(self, primary):
        """Make this server a standby of `primary` from its next start."""
        (self.folder / "data/standby.signal").touch()
        self._command += ["-c", f"primary_conninfo={primary.url()}"]

    def url(self, name="postgres"):
        return f"postgresql://nexus@127.0.0.1:{self.port}/{name}"

    def execute(self, statement, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            connection.execute(statement)

    @contextmanager
    def database(self, template="template1"):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        try:
            yield self.url(name)
        finally:
            self.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def postgresql(*, durable=False, primary=None, within="/var/tmp"):
    debian_folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb = find_or_install("initdb", "postgresql", also_in=debian_folders)
    with tempfile.TemporaryDirectory(dir=within) as folder:
        user = {}
        if os.getuid() == 0:  # It refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        if primary:
            copy = ["--dbname", primary.url(), "--pgdata=data", "--checkpoint=fast", "--no-sync"]
            run(initdb.with_name("pg_basebackup"), *copy, cwd=folder, **user)
        else:
            options = ["--username=nexus", "--auth=trust", "-EUTF8", "--no-locale", "-N"]
            run(initdb, "data", *options, cwd=folder, **user)
        with Daemons(folder, **user) as daemons:
            server = PostgreSQL(daemons, initdb.with_name("postgres"), durable)
            if primary:
                server.follow(primary)
            try:
                server.start()
                yield server
            finally:
                server.crash()


@contextmanager
def pgbouncer(server, mode):
    """Yields the address of a pooler before the server's first database."""
    root = debian("pgbouncer", "pgbouncer", with_dependencies=True)
    libraries = os.pathsep.join(map(str, root.glob("usr/lib/*-linux-gnu")))
    (port,) = free_ports(1)
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        Path(folder, "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={server.port} user=nexus\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {mode}\n"
        )
        as_user = ["--user", "nobody"] if os.getuid() == 0 else []
        command = [root / "usr/sbin/pgbouncer", *as_user, "ini"]
        daemons.start("pgbouncer", *command, env={"LD_LIBRARY_PATH": libraries})
        daemons.wait_for("PgBouncer", lambda: is_listening(port))
        yield f"postgresql://nexus@127.0.0.1:{port}/postgres"


class Redis:
    def __init__(self, daemons):
        (self.port,) = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._daemons = daemons

    def start(self):
        # Debian's is a link to a program that acts by the name that it is called with.
        program = find_or_install("redis-server", "redis-server")
        flags = ["--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        self.process = self._daemons.start("redis", "redis-server", *flags, executable=program)
        self._daemons.wait_for("Redis", lambda: is_listening(self.port))

    def crash(self):
        self.process.kill()
        self.process.wait()

    def call(self, *command):
        with Client(host="127.0.0.1", port=self.port, decode_responses=True) as client:
            return client.execute_command(*command)


@contextmanager
def redis():
    with tempfile.TemporaryDirectory() as folder, Daemons(folder) as daemons:
        server = Redis(daemons)
        server.start()
        yield server


@contextmanager
def s3(within=None):
    """Start an S3 server with one bucket, `nexus`, and yield the variables that lead to it."""
    program = conda("minio", "minio-server") / "minio"
    (port,) = free_ports(1)
    endpoint, key, secret = f"http://127.0.0.1:{port}", "test-key", uuid.uuid4().hex
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with tempfile.TemporaryDirectory(dir=within) as folder, Daemons(folder) as daemons:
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
