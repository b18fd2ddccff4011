"""The route `/api/v1/runs/batch`."""

import asyncio
from typing import Annotated, Generic, TypeVar

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Raw, Struct

from nexus.api.auth.policy import caller_of, changes_runs
from nexus.api.bodies import Upload, decode
from nexus.api.openapi import PROBLEMS, documented
from nexus.api.requests import MAX_RUNS, Body, Id, RunRequest
from nexus.api.responses import json_response
from nexus.api.routes.sweeps import MAX_ROWS
from nexus.api.services import services_of
from nexus.api.submitting import IDEMPOTENCY_KEY, admit, charge_for, idempotency_key_of, spawner_of
from nexus.errors import InvalidRequest
from nexus.runs.records import MAX_DEPENDENCIES
from nexus.service.submit.intake import Batch, Submission
from nexus.service.sweeps import sweep_to_extend

router = APIRouter(tags=["runs"], responses=PROBLEMS)

T = TypeVar("T")

MAX_BODY_BYTES = 64 << 20  # One transaction stores the whole batch.


class BatchRequest(Body, Generic[T], forbid_unknown_fields=True):
    runs: Annotated[list[T], Meta(min_length=1, max_length=MAX_RUNS)]
    sweep: (
        Annotated[
            Id, Meta(description="The sweep that gets these runs as rows. An existing row keeps its run.")
        ]
        | None
    ) = None
    first_row: Annotated[int, Meta(ge=1, le=MAX_ROWS)] = 1
    check_only: Annotated[
        bool, Meta(description="Only check the runs: store nothing, and answer with no ids.")
    ] = False


class BatchAccepted(Struct):
    ids: list[str]


@router.post(
    "/api/v1/runs/batch",
    **documented(BatchAccepted, 202, body=BatchRequest[RunRequest], parameters=[IDEMPOTENCY_KEY]),
)
@changes_runs
async def submit_batch(request: Request) -> Response:
    """Stores all of the runs, or none.

    A refusal has `errors`, with the index of each run that is at fault.
    """
    admit(request)
    with Upload(services_of(request).bodies, request, MAX_BODY_BYTES) as upload:
        ids = await asyncio.to_thread(_accept, request, await upload.read())
    charge_for(request, len(ids))
    return json_response(BatchAccepted(ids), 202 if ids else 200)


def _accept(request: Request, document: bytes | bytearray) -> list[str]:
    body = decode(document, BatchRequest[Raw])
    submissions = list(map(_read, body.runs))
    if sum(len(each.after or ()) for each in submissions if isinstance(each, Submission)) > MAX_DEPENDENCIES:
        raise InvalidRequest(f"A batch may have {MAX_DEPENDENCIES:,} entries of `after` in all.")
    sweep = (
        sweep_to_extend(services_of(request).context, caller_of(request), body.sweep) if body.sweep else None
    )
    return services_of(request).intake.submit_all(
        Batch(submissions, sweep, body.first_row, body.check_only),
        idempotency_key_of(request),
        spawner_of(request),
        caller_of(request),
    )


def _read(entry: Raw) -> Submission | InvalidRequest:
    try:
        return decode(bytes(entry), RunRequest).as_submission()
    except InvalidRequest as error:
        return error
