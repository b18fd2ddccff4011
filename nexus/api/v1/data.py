"""Payloads and results behind signed links, which need no header."""

from typing import Any

from fastapi import APIRouter, Request, Response

from nexus.api.auth.policy import signed_address
from nexus.api.openapi import TEXT_ERRORS, documented
from nexus.api.responses import blob_response
from nexus.api.services import services_of
from nexus.credentials import payload_path, result_path
from nexus.service.attempts.reports import serve_payload, serve_result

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
    return blob_response(
        serve_payload(context, services.find_run(request_id, algorithm), attempt), context.objects
    )


@router.get(result_path("{algorithm}", "{request_id}"), **documented(bytes))
@signed_address
def download_result(request: Request, algorithm: str, request_id: str) -> Response:
    """A run's stored result, at the signed address that is its `resultUri`."""
    context = services_of(request).context
    context.credentials.check_link(
        result_path(algorithm, request_id), request.query_params, context.database.clock()
    )
    return blob_response(serve_result(context, request_id), context.objects)
