"""Wherever `/api/v1` takes an id, it takes the start of one too."""

import asyncio
from typing import Annotated

from fastapi import Depends, Request

from nexus.api.auth.policy import caller_of
from nexus.api.services import services_of
from nexus.runs.ids import is_short
from nexus.service.reading.short_ids import full_run_ids


async def _run_id(request: Request, run_id: str) -> str:
    if not is_short(run_id):
        return run_id
    context, caller = services_of(request).context, caller_of(request)
    return (await asyncio.to_thread(full_run_ids, context, caller, [run_id]))[0]


RunId = Annotated[str, Depends(_run_id)]
