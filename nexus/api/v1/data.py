"""Payloads and results behind signed links, which need no header."""

from typing import Any

from fastapi import APIRouter, Request, Response

from nexus.api.auth.policy import signed_address
from nexus.api.openapi import TEXT_ERRORS, documented
from nexus.api.responses import blob_response
from nexus.api.services import services_of
from nexus.credentials import payload_path, result_path
from nexus.errors import Forbidden, NotFound
from nexus.runs.jobs import LACK_OF_ROOM
from nexus.service.reports import attempt_has_ended
from nexus.store.queries import runs
from nexus.store.transitions import attempts

router = APIRouter(tags=["signed links"], responses=TEXT_ERRORS)


@router.get(payload_path("{algorithm}", "{request_id}"), **documented(dict[str, Any]))
@signed_address
def download_payload(request: Request, algorithm: str, request_id: str) -> Response:
    """A run's parameters, at the signed address that is its `payloadUri`."""
    services, query = services_of(request), request.query_params
    context, attempt = services.context, None
    if "attempt" in query:
        attempt = context.credentials.attempt_of_payload_link(request_id, query)
    else:
        context.credentials.check_link(payload_path(algorithm, request_id), query, context.database.clock())
    run = services.find_run(request_id, algorithm)
    if attempt and not run.is_live(attempt):
        raise attempt_has_ended(attempt)
    if attempt and run.stage.is_final:  # Its shard may have started it again before we could stop that.
        raise Forbidden(f"Run {run.id} has finished, so it gets its parameters no more.")
    # The dispatcher may be about to move it as a run that has no pod running. One of the two must lose.
    seems_idle = run.attempt and (run.attempt.started_at is None or run.attempt.reason_code in LACK_OF_ROOM)
    if attempt and seems_idle and not context.database.write(attempts.note_sign_of_life, attempt):
        raise attempt_has_ended(attempt)
    return blob_response(context.database.read(runs.payload, run), context.objects)


@router.get(result_path("{algorithm}", "{request_id}"), **documented(bytes))
@signed_address
def download_result(request: Request, algorithm: str, request_id: str) -> Response:
    """A run's stored result, at the signed address that is its `resultUri`."""
    context = services_of(request).context
    context.credentials.check_link(
        result_path(algorithm, request_id), request.query_params, context.database.clock()
    )
    result = context.database.read(runs.result, request_id)
    if result is None:
        raise NotFound(f"Run {request_id} has no stored result.")
    return blob_response(result, context.objects)
