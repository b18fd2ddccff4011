"""API tokens, by their digests."""

from typing import Any

import msgspec

from nexus.access.rights import Grant
from nexus.access.tokens import ApiToken
from nexus.runs.accounting.changes import Change, FieldChange, differences
from nexus.runs.records import timestamp
from nexus.store.database import Transaction
from nexus.store.queries.fleet import changes
from nexus.store.schema import tokens


def add(tx: Transaction, token: ApiToken, digest: str) -> None:
    row = msgspec.structs.asdict(token) | {"digest": digest}
    row["rights"] = msgspec.json.encode(row.pop("grant")).decode()
    if tx.execute(tx.upsert(tokens).values(row).on_conflict_do_nothing().returning(tokens.c.id)).first():
        expiry = token.expires_at and timestamp(token.expires_at)
        fields = differences(None, {"id": token.id, **msgspec.to_builtins(token.grant), "expiresAt": expiry})
        changes.record(tx, Change(token.created_by, "create", "token", token.name, fields))


def find(tx: Transaction, digest: str) -> ApiToken | None:
    row = tx.execute(tokens.select().where(tokens.c.digest == digest)).first()
    return _token(row) if row else None


def issued(tx: Transaction) -> list[ApiToken]:
    return [_token(row) for row in tx.execute(tokens.select().order_by(tokens.c.created_at))]


def revoke(tx: Transaction, token_id: str, by: str | None = None) -> None:
    standing = tokens.update().where(tokens.c.id == token_id, tokens.c.revoked_at.is_(None))
    if name := tx.execute(standing.values(revoked_at=tx.now).returning(tokens.c.name)).scalar():
        fields = [FieldChange("state", "active", "revoked"), FieldChange("id", token_id, token_id)]
        changes.record(tx, Change(by, "revoke", "token", name, fields))


def note_use(tx: Transaction, token_id: str) -> None:
    tx.execute(tokens.update().where(tokens.c.id == token_id).values(used_at=tx.now))


def _token(row: Any) -> ApiToken:
    grant = msgspec.json.decode(row.rights, type=Grant)
    return ApiToken(
        row.id, row.name, grant, row.created_at, row.expires_at, row.revoked_at, row.created_by, row.used_at
    )
