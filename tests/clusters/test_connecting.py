"""Credential plugins, certificates, proxies and deadlines, against a real API server."""

import base64
import json
import select
import socket
import socketserver
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from nexus.kube.cluster import Cluster, ClusterError
from tests.support.manifests import template
from tests.support.nexus import Server
from tests.support.processes import eventually

OURS = "/api/v1/namespaces/nexus"
PLUGIN = """\
import datetime, json, os, pathlib, subprocess, sys
request = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
orders = json.loads(pathlib.Path(os.environ["ORDERS"]).read_text())
with open("runs", "a") as runs:
    print(json.dumps(request), file=runs)
if len(open("runs").readlines()) <= orders.get("failures", 0):
    sys.exit("the metadata service timed out")
if orders.get("hangs"):
    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path("child").write_text(str(child.pid))
    child.wait()
expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=orders.get("lasts", 900))
status = orders["status"] | {"expirationTimestamp": expiry.strftime("%Y-%m-%dT%H:%M:%SZ")}
print(json.dumps(request | {"status": status}))
"""


class Plugin:
    def __init__(self, control_plane, path):
        self.folder, self._token = path.parent, control_plane.token
        plugin = {
            "apiVersion": "client.authentication.k8s.io/v1beta1",
            "command": "./plugin",
            "env": [{"name": "ORDERS", "value": "orders"}],
            "provideClusterInfo": True,
            "installHint": "Ask your administrator for it.",
        }
        self.kubeconfig = write_kubeconfig(control_plane, path, {"exec": plugin})
        (self.folder / "plugin").write_text(f"#!{sys.executable} -S\n{PLUGIN}")
        (self.folder / "plugin").chmod(0o755)
        (self.folder / "runs").touch()
        self.order()

    def order(self, **orders):
        (self.folder / "next").write_text(json.dumps({"status": {"token": self._token}} | orders))
        (self.folder / "next").rename(self.folder / "orders")

    @property
    def runs(self):
        return [json.loads(line) for line in (self.folder / "runs").read_text().splitlines()]


def write_kubeconfig(control_plane, path, user=None, **cluster):
    document = json.loads(control_plane.write_kubeconfig(path).read_text())
    document["users"][0]["user"] = user or document["users"][0]["user"]
    document["clusters"][0]["cluster"] |= cluster
    path.write_text(json.dumps(document))
    return path


@pytest.fixture
def plugin(control_plane, tmp_path):
    return Plugin(control_plane, tmp_path / "kubeconfig")


@pytest.fixture
def api(plugin):
    with closing(Cluster(plugin.kubeconfig)) as cluster:
        yield cluster


def answers(cluster):
    with suppress(ClusterError):
        return cluster.call("GET", OURS)["kind"] == "Namespace"


def test_a_failed_plugin_is_the_reason_and_is_run_again(control_plane, plugin, api):
    plugin.order(failures=100)
    with pytest.raises(ClusterError, match="plugin exited with code 1: the metadata service timed out"):
        api.call("GET", OURS)

    plugin.order()

    eventually(lambda: answers(api))
    told = plugin.runs[-1]["spec"]
    assert told["interactive"] is False
    assert base64.b64decode(told["cluster"]["certificate-authority-data"]) == (
        control_plane.authority.read_bytes()
    )


def test_a_token_with_minutes_left_is_fetched_once_for_all_callers(plugin, api):
    plugin.order(lasts=240)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answers, [api] * 40)) == [True] * 40

    assert len(plugin.runs) == 1


@pytest.mark.parametrize("first", [{"lasts": 0}, {"status": {"token": "revoked"}}])
def test_an_expired_or_refused_token_is_replaced(plugin, api, first):
    plugin.order(**first)
    api.connect()
    plugin.order()

    eventually(lambda: answers(api) and len(plugin.runs) > 1)

    assert [answers(api) for _ in range(5)] == [True] * 5
    assert len(plugin.runs) == 2


def test_a_plugin_that_hangs_is_killed_with_its_children(plugin, api, monkeypatch):
    plugin.order(hangs=True)
    with monkeypatch.context() as patch:
        patch.setattr("nexus.kube.exec_plugin.TIMEOUT_SECONDS", 3)
        with pytest.raises(ClusterError, match="did not finish in 3 s"):
            api.call("GET", OURS)

    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((plugin.folder / "child").read_text()))
        eventually(lambda: child.status() == psutil.STATUS_ZOMBIE)
    plugin.order()
    eventually(lambda: answers(api))


def test_a_plugin_that_is_missing_or_gives_nothing_says_so(plugin, api):
    plugin.order(status={})
    with pytest.raises(ClusterError, match="neither a token nor a certificate"):
        api.call("GET", OURS)

    (plugin.folder / "plugin").unlink()
    with pytest.raises(ClusterError, match=r"No such file or directory\. Ask your administrator"):
        Cluster(plugin.kubeconfig).call("GET", OURS)


def test_a_server_outlasts_failing_plugins_of_its_templates_cluster_and_of_a_shard(control_plane, tmp_path):
    control_plane.apply(template("plugged"))
    source = Plugin(control_plane, tmp_path / "source/kubeconfig")
    shard = Plugin(control_plane, tmp_path / "shards/west.kubeconfig")
    for each in (source, shard):
        each.order(failures=100)

    def problem():
        return "".join(each["problem"] or "" for each in server.http.get("/api/v1/shards").json()["items"])

    with ExitStack() as stack:
        stack.callback(control_plane.kubectl, "delete", "nexusalgorithmtemplate", "plugged")
        stack.callback(control_plane.delete_all_jobs)
        flags = "--kubeconfig", source.kubeconfig, "--shards", shard.folder, "--no-sync"
        server = stack.enter_context(Server(tmp_path, *flags))
        eventually(lambda: "the metadata service timed out" in server.http.get("/readyz").text)
        eventually(lambda: "the metadata service timed out" in problem())

        for each in (source, shard):
            each.order()

        eventually(lambda: server.http.get("/readyz").is_success, 60)
        run_id = server.submit("plugged")
        eventually(lambda: control_plane.jobs(run_id), 60)


@contextmanager
def serving(handle):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                handle(self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def relay(client, port):
    with socket.create_connection(("127.0.0.1", port)) as target:
        while True:
            source = select.select([client, target], [], [])[0][0]
            if not (data := source.recv(65536)):
                return
            (target if source is client else client).sendall(data)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_proxy_gets_its_password_and_the_servers_name(control_plane, tmp_path, monkeypatch, scheme):
    heard = []

    def http(client):
        request, *lines = client.recv(4096).decode().splitlines()
        headers = dict(line.lower().partition(": ")[:1] + line.partition(": ")[2:] for line in lines if line)
        login = base64.b64decode(headers["proxy-authorization"].split()[1]).decode()
        heard.append((login, request.split()[1].partition(":")[0]))
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        relay(client, control_plane.port)

    def socks5(client):
        with client.makefile("rb") as stream:

            def field(after):
                return stream.read(stream.read(after + 1)[-1]).decode()

            field(1)
            client.sendall(b"\5\2")
            login = f"{field(1)}:{field(0)}"
            client.sendall(b"\1\0")
            heard.append((login, field(4)))
            stream.read(2)
        client.sendall(b"\5\0\0\1" + bytes(6))
        relay(client, control_plane.port)

    monkeypatch.setenv("no_proxy", "*")  # It does not apply to a kubeconfig's own proxy.
    with serving({"http": http, "socks5": socks5}[scheme]) as port:
        fields = {
            "server": f"https://localhost:{control_plane.port}",
            "tls-server-name": "127.0.0.1",
            "proxy-url": f"{scheme}://me:p%40ss@127.0.0.1:{port}",
        }
        with closing(Cluster(write_kubeconfig(control_plane, tmp_path / "kubeconfig", **fields))) as cluster:
            assert cluster.call("GET", OURS)["kind"] == "Namespace"

    assert heard == [("me:p@ss", "localhost")]


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n"]
)
def test_an_answer_that_trickles_has_a_deadline(control_plane, tmp_path, monkeypatch, start):
    def trickle(client):
        client.sendall(start)
        while True:
            client.sendall(b" ")
            time.sleep(0.1)

    monkeypatch.setattr("nexus.kube.cluster.READ_SECONDS", 0.4)
    with serving(trickle) as port:
        kubeconfig = write_kubeconfig(control_plane, tmp_path / "config", server=f"http://127.0.0.1:{port}")
        with closing(Cluster(kubeconfig)) as cluster, pytest.raises(ClusterError, match="timed out"):
            cluster.call("GET", OURS)


def certificate(name, issuer=None):
    """With its key, and in PEM. Like those of older clusters, it has no key usage and no key identifiers."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer_name, issuer_key = (issuer[0].subject, issuer[1]) if issuer else (subject, key)
    day = timedelta(days=1)
    made = (
        x509.CertificateBuilder(issuer_name, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.BasicConstraints(not issuer, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return made, key, made.public_bytes(pem).decode(), secret.decode()


def test_an_old_authority_is_trusted_and_a_plugins_certificate_is_shown(plugin, tmp_path, monkeypatch):
    authority = certificate("authority")
    (tmp_path / "ca").write_text(authority[2])
    (tmp_path / "server").write_text("".join(certificate("api", authority)[2:]))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server")
    tls.load_verify_locations(tmp_path / "ca")
    tls.verify_mode = ssl.CERT_REQUIRED
    *_, public, secret = certificate("worker", authority)
    plugin.order(status={"clientCertificateData": public, "clientKeyData": secret})
    default_context = ssl.create_default_context

    def as_since_python_3_13(**options):
        context = default_context(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    def name_the_caller(client):
        with tls.wrap_socket(client, server_side=True) as secured:
            secured.recv(4096)
            body = json.dumps(dict(secured.getpeercert()["subjectAltName"]))
            secured.sendall(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    def call(name):
        document = json.loads(plugin.kubeconfig.read_text())
        fields = {"certificate-authority": "ca", "tls-server-name": name}
        document["clusters"][0]["cluster"] = {"server": f"https://127.0.0.1:{port}", **fields}
        plugin.kubeconfig.write_text(json.dumps(document))
        with closing(Cluster(plugin.kubeconfig)) as cluster:
            return cluster.call("GET", "/")

    monkeypatch.setattr(ssl, "create_default_context", as_since_python_3_13)
    with serving(name_the_caller) as port:
        assert call("api") == {"DNS": "worker"}
        with pytest.raises(ClusterError, match="Hostname mismatch"):
            call("another")
