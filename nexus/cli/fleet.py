"""`nexus shards`."""

import msgspec
import typer

from nexus.cli.connection import DEFAULT_URL, AsJson, Connection, Token, Url
from nexus.cli.output import local_time, note, say_json, say_table

commands = typer.Typer(callback=lambda: None)


class _Shard(msgspec.Struct):
    name: str
    state: str
    since: str | None
    problem: str | None
    worker: str | None
    starting: int
    running: int


class _Shards(msgspec.Struct):
    items: list[_Shard]


@commands.command()
def shards(url: Url = DEFAULT_URL, token: Token = None, as_json: AsJson = False) -> None:
    """List the shards: whether each can be reached, who watches it, and what runs there."""
    document = Connection(url, token).call("GET", "/api/v1/shards")
    if as_json:
        return say_json(document)
    rows = [
        (
            shard.name,
            shard.state,
            local_time(shard.since) if shard.since else "-",
            str(shard.starting),
            str(shard.running),
            shard.worker or "-",
            shard.problem or "",
        )
        for shard in msgspec.json.decode(document, type=_Shards).items
    ]
    if not rows:
        return note("No shards.")
    return say_table([("SHARD", "STATE", "SINCE", "STARTING", "RUNNING", "WORKER", "PROBLEM"), *rows])
