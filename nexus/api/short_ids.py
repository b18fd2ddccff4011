"""Wherever `/api/v1` takes an id, it takes the start of one too."""

import asyncio
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Request
from msgspec import structs

from nexus.api.auth.policy import caller_of
from nexus.api.services import services_of
from nexus.store.queries.runs import RunFilter
from nexus.store.queries.short_ids import full_run_id, full_sweep_id, is_short


def full_run_ids(request: Request, names: Sequence[str]) -> list[str]:
    read, caller = services_of(request).context.database.read, caller_of(request)
    return [read(full_run_id, name, caller) if is_short(name) else name for name in names]


def with_full_ids(request: Request, matching: RunFilter) -> RunFilter:
    read, caller = services_of(request).context.database.read, caller_of(request)
    return structs.replace(
        matching,
        parent_id=matching.parent_id and read(full_run_id, matching.parent_id, caller),
        sweep_id=matching.sweep_id and read(full_sweep_id, matching.sweep_id, caller),
    )


async def _run_id(request: Request, run_id: str) -> str:
    return (await asyncio.to_thread(full_run_ids, request, [run_id]))[0] if is_short(run_id) else run_id


RunId = Annotated[str, Depends(_run_id)]
