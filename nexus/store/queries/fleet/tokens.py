"""API tokens, by their digests."""

from typing import Any

import msgspec

from nexus.access.rights import Grant
from nexus.access.tokens import ApiToken
from nexus.store.database import Transaction
from nexus.store.schema import tokens


def add(tx: Transaction, token: ApiToken, digest: str) -> None:
    row = msgspec.structs.asdict(token) | {"digest": digest}
    row["rights"] = msgspec.json.encode(row.pop("grant")).decode()
    tx.execute(tx.upsert(tokens).values(row).on_conflict_do_nothing())


def find(tx: Transaction, digest: str) -> ApiToken | None:
    row = tx.execute(tokens.select().where(tokens.c.digest == digest)).first()
    return _token(row) if row else None


def issued(tx: Transaction) -> list[ApiToken]:
    return [_token(row) for row in tx.execute(tokens.select().order_by(tokens.c.created_at))]


def revoke(tx: Transaction, token_id: str) -> None:
    standing = tokens.update().where(tokens.c.id == token_id, tokens.c.revoked_at.is_(None))
    tx.execute(standing.values(revoked_at=tx.now))


def _token(row: Any) -> ApiToken:
    grant = msgspec.json.decode(row.rights, type=Grant)
    return ApiToken(row.id, row.name, grant, row.created_at, row.expires_at, row.revoked_at)
