"""An OpenID Connect provider of the tests' own: a discovery document, keys, and the tokens that they sign."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

AUDIENCE = "nexus-api"


def new_key(algorithm):
    return (
        ec.generate_private_key(ec.SECP256R1())
        if algorithm == "ES256"
        else rsa.generate_private_key(65537, 2048)
    )


class IdentityServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.issuer = f"http://127.0.0.1:{self.server_port}/realm"
        self.keys = {"first": ("RS256", new_key("RS256"))}
        self.is_down = False
        self.answering = threading.Event()
        self.answering.set()
        self.key_fetches = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def claims(self, **changes):
        usual = {"iss": self.issuer, "aud": AUDIENCE, "sub": "u-17", "exp": int(time.time()) + 3600}
        return {name: value for name, value in (usual | changes).items() if value is not None}

    def token(self, key_id="first", **claims):
        algorithm, key = self.keys[key_id]
        return jwt.encode(self.claims(**claims), key, algorithm, headers={"kid": key_id})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.answering.wait()
        server.key_fetches += self.path == "/realm/keys"
        documents = {
            "/realm/.well-known/openid-configuration": {
                "issuer": server.issuer,
                "jwks_uri": f"{server.issuer}/keys",
            },
            "/realm/keys": {
                "keys": [
                    jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
                    | {"kid": key_id}
                    for key_id, (algorithm, key) in server.keys.items()
                ]
            },
        }
        self.send_response(503 if server.is_down else 200 if self.path in documents else 404)
        self.end_headers()
        self.wfile.write(json.dumps(documents.get(self.path)).encode())

    def log_message(self, *_):
        pass
