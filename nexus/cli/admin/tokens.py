"""`nexus token`. It works on the database itself, so that the first token needs no token."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated

import msgspec
import typer

from nexus.access.rights import Grant, Role
from nexus.access.tokens import NAME, TRUST_SECONDS, ApiToken, digest_of, local_user, mint
from nexus.cli.options import with_settings
from nexus.cli.output import AsJson, local_time, note, say, say_json, say_table
from nexus.errors import InvalidRequest, NotFound, suggest
from nexus.runs.records import timestamp
from nexus.settings import Settings
from nexus.store import migrate
from nexus.store.database import Database
from nexus.store.queries.fleet import queues, tokens

group = typer.Typer(no_args_is_help=True, help="Create, list and revoke API tokens.")
commands = typer.Typer()
commands.add_typer(group, name="token")

MAX_LIMITS = 100
_WHERE = ["data", "database_url"]


@with_settings(group, _WHERE)
def create(
    settings: Settings,
    *,
    name: Annotated[str, typer.Argument(help="The token's owner. Runs and their histories show this name.")],
    role: Annotated[Role, typer.Option(case_sensitive=False, help="What the token may do.")] = Role.SUBMITTER,
    algorithm: Annotated[
        list[str] | None, typer.Option(help="Limit the token to this algorithm. May be repeated.")
    ] = None,
    queue: Annotated[
        list[str] | None, typer.Option(help="Limit the token to this queue. May be repeated.")
    ] = None,
    days: Annotated[
        float | None, typer.Option(help="How many days the token lasts. Default: until it is revoked.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    if not NAME.fullmatch(name):
        raise InvalidRequest("A token's name has up to 100 letters, digits and . _ @ + -")
    if days is not None and not 0 < days <= 36_500:
        raise InvalidRequest("--days must be more than 0 and at most 36500.")
    grant = Grant(role, _names("--algorithm", algorithm), _names("--queue", queue))
    token_id, text = mint()
    with _opened(settings, creates=True) as database:
        now = database.clock()
        token = ApiToken(
            token_id, name, grant, now, now + days * 86_400 if days else None, created_by=local_user()
        )
        database.write(tokens.add, token, digest_of(text))
        note(f"Token {token_id} for {name}, as {grant}, is stored in {database.description}.")
        known = database.read(queues.idle_loads)
        for unknown in sorted(set(queue or ()) - known.keys()):
            note(f"There is no queue {unknown} at present.{suggest(unknown, known)}")
    if as_json:
        say_json(msgspec.json.encode(_shown(token, now) | {"token": text}))
    else:
        say(text)


@with_settings(group, _WHERE, name="list")
def list_tokens(settings: Settings, *, as_json: AsJson = False) -> None:
    """List the tokens, including those that no longer work."""
    with _opened(settings) as database:
        issued, now = database.read(tokens.issued), database.clock()
    if as_json:
        return say_json(msgspec.json.encode([_shown(token, now) for token in issued]))
    if not issued:
        return note("No tokens. Make one with `nexus token create NAME --role ROLE`.")
    rows = [
        (
            token.id,
            token.name,
            _state(token, now),
            local_time(timestamp(token.created_at)),
            local_time(timestamp(token.expires_at)) if token.expires_at else "-",
            local_time(timestamp(token.used_at)) if token.used_at else "-",
            token.created_by or "-",
            str(token.grant),
        )
        for token in issued
    ]
    return say_table(
        [("ID", "NAME", "STATE", "CREATED", "EXPIRES", "LAST USED", "CREATED BY", "ROLE"), *rows]
    )


@with_settings(group, _WHERE)
def revoke(
    settings: Settings, *, which: Annotated[str, typer.Argument(metavar="ID", help="A token's id or name.")]
) -> None:
    """Revoke a token. Once this returns, every server refuses it."""
    with _opened(settings) as database:
        token = _choose(database.read(tokens.issued), which, database.clock())
        database.write(tokens.revoke, token.id, local_user())
    time.sleep(TRUST_SECONDS)
    say(f"Token {token.id} of {token.name} is revoked. Runs that it submitted go on.")


def _choose(issued: list[ApiToken], which: str, now: float) -> ApiToken:
    matching = [token for token in issued if which in (token.id, token.name) or f".{token.id}." in which]
    if not matching:
        hint = suggest(which, {token.name for token in issued})
        raise NotFound(f"No token has that id or name.{hint} `nexus token list` shows them.")
    working = [token for token in matching if not token.lapse(now)]
    if len(working) > 1:
        raise InvalidRequest(
            f"Several tokens have that name. Give an id: {', '.join(t.id for t in working)}."
        )
    return (working or matching)[-1]


def _names(flag: str, given: list[str] | None) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for text in given or () for name in text.split(",")))
    if len(names) > MAX_LIMITS:
        raise InvalidRequest(f"{flag} takes at most {MAX_LIMITS} names.")
    for name in names:
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", name):
            raise InvalidRequest(f"{flag} {name!r} is not a name of lower-case letters, digits, - and .")
    return names


@contextmanager
def _opened(settings: Settings, *, creates: bool = False) -> Iterator[Database]:
    if not creates:
        settings.require_database()
    if is_new := settings.lacks_database:
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        note(
            f"There was no database in {settings.data}, so this starts one. Give the server the same --data."
        )
    with closing(Database(settings.effective_database_url)) as database:
        (migrate.upgrade if is_new else migrate.require_current)(database)
        database.align_clock()
        yield database


def _state(token: ApiToken, now: float) -> str:
    return "revoked" if token.revoked_at else "expired" if token.lapse(now) else "active"


def _shown(token: ApiToken, now: float) -> dict[str, object]:
    return {
        "id": token.id,
        "name": token.name,
        "state": _state(token, now),
        **msgspec.structs.asdict(token.grant),
        "createdAt": timestamp(token.created_at),
        "expiresAt": token.expires_at and timestamp(token.expires_at),
        "createdBy": token.created_by,
        "lastUsedAt": token.used_at and timestamp(token.used_at),
    }
