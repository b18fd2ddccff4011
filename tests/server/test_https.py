"""The client before a proxy that adds TLS."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nexus.client import Client
from nexus.errors import Unavailable
from tests.support.certificates import self_signed


def test_the_client_sends_its_token_only_to_a_server_that_proves_its_name(tmp_path, monkeypatch):
    (certificate, tls), tokens = self_signed(tmp_path), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"items": []}')

    def pools():
        with Client(f"https://127.0.0.1:{server.server_port}", "secret", patience=0) as nexus:
            return nexus.pools()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
                pools()
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            assert (pools(), tokens) == ([], ["Bearer secret"])
        finally:
            server.shutdown()
