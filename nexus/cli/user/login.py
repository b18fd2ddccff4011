"""`nexus login` and `nexus logout`."""

import os
import queue
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Annotated
from urllib.parse import parse_qsl, urlsplit

import msgspec
import typer

from nexus.access.rights import Caller
from nexus.access.sessions import Authorization, Session
from nexus.cli.connection import Connection, Url
from nexus.cli.output import note, say
from nexus.client.logins import SavedLogin
from nexus.client.transport import DEFAULT_URL
from nexus.errors import NexusError

commands = typer.Typer()

PATIENCE_SECONDS = 600
CALLBACK_PATH = "/callback"


@commands.command()
def login(
    url: Url = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The local port to which the browser returns.")
    ] = 8250,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address to open.")] = False,
) -> None:
    """Sign in through the server's identity provider. Commands and Python clients then need no token."""
    connection, addresses = Connection(url or DEFAULT_URL, ""), queue.SimpleQueue[str]()
    with _listening(port, addresses) as redirect_uri:
        document = connection.call("POST", "/api/v1/login", json={"redirectUri": redirect_uri})
        begun = msgspec.json.decode(document, type=Authorization)
        note(f"Sign in at {begun.url}")
        note("If your browser is on another machine, paste here the address at which it ends up.")
        threading.Thread(target=_read_pasted, args=[addresses], daemon=True).start()
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=[begun.url], daemon=True).start()
        code = _await_code(addresses, begun.state)
    proof = {"code": code, "verifier": begun.verifier, "nonce": begun.nonce, "redirectUri": redirect_uri}
    session = msgspec.json.decode(connection.call("POST", "/api/v1/login/token", json=proof), type=Session)
    SavedLogin(connection.url).save(session)
    caller = msgspec.json.decode(
        Connection(connection.url, session.token).call("GET", "/api/v1/me"), type=Caller
    )
    say(f"Signed in to {connection.url} as {caller}.")
    if url and not os.environ.get("NEXUS_URL"):
        note(f"To use it without --url: export NEXUS_URL={connection.url}")
    if os.environ.get("NEXUS_TOKEN"):
        note("NEXUS_TOKEN is set, and is used instead of this sign-in until you unset it.")


@commands.command()
def logout(url: Url = None) -> None:
    """Forget the sign-in that `nexus login` saved for a server."""
    address = Connection(url or DEFAULT_URL, "").url
    if not (saved := SavedLogin.find(address)):
        return note(f"You are not signed in to {address}.")
    saved.path.unlink(missing_ok=True)
    return say(f"Signed out of {address}.")


@contextmanager
def _listening(port: int, addresses: queue.SimpleQueue[str]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            is_ours = urlsplit(self.path).path == CALLBACK_PATH
            self.send_response(200 if is_ours else 404)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            if is_ours:
                self.wfile.write(b"You can close this page. The terminal says whether you are signed in.\n")
                addresses.put(self.path)

        def log_message(self, *_: object) -> None:
            """The address holds the code, so it is not logged."""

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise NexusError(
            f"Cannot listen on port {port}: {error.strerror}. Is another `nexus login` open?"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}{CALLBACK_PATH}"
        server.shutdown()


def _read_pasted(addresses: queue.SimpleQueue[str]) -> None:
    # The buffered stream would hold a lock here, over which Python aborts when it exits.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as lines:
        for line in lines:
            if line.strip():
                addresses.put(line.decode(errors="replace").strip())


def _await_code(addresses: queue.SimpleQueue[str], state: str) -> str:
    while True:
        try:
            answer = dict(
                parse_qsl(addresses.get(timeout=PATIENCE_SECONDS).partition("?")[2].partition("#")[0])
            )
        except queue.Empty:
            raise NexusError(f"Nobody signed in within {PATIENCE_SECONDS // 60} minutes.") from None
        # Some providers leave the state out of a refusal, which can do no harm.
        if "error" in answer and answer.get("state", state) == state:
            raise NexusError(
                f"The identity provider refused: {answer.get('error_description') or answer['error']}"
            )
        if answer.get("state") == state and "code" in answer:
            return answer["code"]
        note("That address is not the answer to this sign-in. Still waiting.")
