"""`nexus webhooks`."""

import msgspec
import typer

from nexus.cli.connection import AsJson, Connection, Token, Url
from nexus.cli.output import note, say_json, say_table

commands = typer.Typer()


@commands.command()
def webhooks(url: Url = None, token: Token = None, as_json: AsJson = False) -> None:
    """Show where webhooks may go, and the secret with which each receiver checks them."""
    document = Connection(url, token).call("GET", "/api/v1/webhooks")
    if as_json:
        say_json(document)
    elif listed := msgspec.json.decode(document):
        say_table([("PREFIX", "SECRET"), *((each["prefix"], each["secret"]) for each in listed)])
    else:
        note("No webhook may go anywhere. The server's --webhook-prefixes lists the allowed addresses.")
