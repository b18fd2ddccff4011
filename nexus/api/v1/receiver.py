"""The routes on which algorithms report.

The v1 client sends the receiver no token, so an attempt's proof is a prefix of the path. The
bare routes serve operators and, with authentication off, algorithms that have the address built in.
"""

import asyncio
import re
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct

from nexus.access.rights import Caller
from nexus.api.auth.policy import caller_of, reads_runs, reports, signed_address
from nexus.api.bodies import Upload
from nexus.api.openapi import TEXT_ERRORS, documented
from nexus.api.requests import V1Report
from nexus.api.responses import blob_response, json_response
from nexus.api.services import services_of
from nexus.api.v1.scheduler import RUN
from nexus.api.v1.views import V1Check
from nexus.credentials import rank_in
from nexus.errors import Forbidden, NotFound, Unavailable
from nexus.runs import outcomes
from nexus.runs.records import Usage
from nexus.service.attempts.gang_reports import await_news
from nexus.service.attempts.reports import (
    receive_from_operator,
    receive_outcome,
    receive_result,
    require_live,
    serve_payload,
)
from nexus.service.permissions import require_reporting

router = APIRouter(tags=["receiver"], responses=TEXT_ERRORS)

_MEDIA_TYPE = re.compile(r"(?=.{,255}\Z)[\w.+-]+/[\w.+-]+(?: ?;[ -~]*)?", re.ASCII)
_MAX_BYTES_IN_MEMORY = 1 << 20
_CURL_DEFAULT_TYPE = "application/x-www-form-urlencoded"


class ResultReceipt(Struct):
    """`stored` is false if the run had an outcome already, is to start again, or the rank is not 0."""

    stored: bool


@router.post(f"/algorithm/v1/complete/{RUN}", **documented(dict[str, str], 202, body=V1Report))
@reports
async def complete(request: Request, algorithm: str, request_id: str) -> Response:
    """A report for an unknown or finished run is accepted, and changes nothing."""
    return await _complete(request, algorithm, request_id, caller_of(request))


@router.get(f"/algorithm/v1/check/{RUN}", **documented(V1Check))
@reads_runs
def check(request: Request, algorithm: str, request_id: str) -> Response:
    """Whether the run has finished."""
    return json_response(
        V1Check(services_of(request).run_to_read(request, request_id, algorithm).stage.is_final)
    )


@router.post(
    f"/attempts/{{token}}/algorithm/v1/complete/{RUN}", **documented(dict[str, str], 202, body=V1Report)
)
@signed_address
async def complete_as_attempt(request: Request, token: str, algorithm: str, request_id: str) -> Response:
    """The receiver's report, as an algorithm sends it with the token of its attempt."""
    return await _complete(
        request, algorithm, request_id, _bearer_of(request, token, request_id), rank_in(token)
    )


@router.get(f"/attempts/{{token}}/algorithm/v1/check/{RUN}", **documented(V1Check))
@signed_address
def check_as_attempt(request: Request, token: str, algorithm: str, request_id: str) -> Response:
    """The receiver's check, likewise."""
    _bearer_of(request, token, request_id)
    return json_response(V1Check(services_of(request).find_run(request_id, algorithm).stage.is_final))


@router.put("/attempts/{token}/result", **documented(ResultReceipt, body=bytes))
@router.post("/attempts/{token}/result", **documented(ResultReceipt, body=bytes))
@signed_address
async def store_result(
    request: Request,
    token: str,
    cpu_seconds: Annotated[float | None, Query(alias="cpuSeconds", ge=0, le=2**53)] = None,
    peak_bytes: Annotated[int | None, Query(alias="peakMemoryBytes", ge=0, le=2**53)] = None,
) -> Response:
    """Stores any body as the result, and completes the run. POST is for BusyBox's wget, which cannot PUT."""
    services = services_of(request)
    attempt = services.context.credentials.attempt_of_token(token)
    if rank_in(token):
        await asyncio.to_thread(lambda: require_live(services.find_run(attempt.run_id), attempt))
        return json_response(ResultReceipt(stored=False))
    content_type = request.headers.get("content-type", "")
    if content_type == _CURL_DEFAULT_TYPE or not _MEDIA_TYPE.fullmatch(content_type):
        content_type = "application/octet-stream"
    try:
        with Upload(services.bodies, request) as upload, SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY) as body:
            await upload.copy_to(body.write)
            body.seek(0)
            if rank_in(token) is not None:
                await await_news(services.context, attempt)
            stored = await asyncio.to_thread(
                receive_result,
                services.context,
                attempt,
                body,
                upload.size,
                content_type,
                Usage(cpu_seconds, peak_bytes),
            )
    except OSError as error:
        raise Unavailable(f"The result cannot be spooled: {error.strerror}.") from None
    return json_response(ResultReceipt(stored))


@router.get("/attempts/{token}/payload", **documented(dict[str, Any]))
@signed_address
def download_own_payload(request: Request, token: str) -> Response:
    """The run's parameters. A runner fetches large ones here."""
    services = services_of(request)
    context, attempt = services.context, services.context.credentials.attempt_of_token(token)
    return blob_response(serve_payload(context, services.find_run(attempt.run_id), attempt), context.objects)


def _bearer_of(request: Request, token: str, run_id: str) -> Caller:
    attempt = services_of(request).context.credentials.attempt_of_token(token)
    if attempt.run_id != run_id:
        raise Forbidden(f"The token is for run {attempt.run_id}, not {run_id}.")
    return Caller(None, (), attempt)


async def _complete(
    request: Request, algorithm: str, run_id: str, reporter: Caller, rank: int | None = None
) -> Response:
    """Any member of a gang may report an error, but only rank 0 a success."""
    services = services_of(request)
    report = await services.bodies.decode(request, V1Report)
    operator = None if reporter.attempt else reporter.name
    if rank and not report.error_cause:
        return json_response({}, 202)
    cause = (
        f"Rank {rank}: {report.error_cause}"
        if rank is not None and report.error_cause
        else report.error_cause
    )
    outcome = outcomes.reported(report.result_uri or "", cause or "", report.error_details or "", operator)
    if reporter.attempt and rank is not None:
        await await_news(services.context, reporter.attempt)
    with suppress(NotFound):
        run = await asyncio.to_thread(services.find_run, run_id, algorithm)
        require_reporting(reporter, run)
        if reporter.attempt:
            await asyncio.to_thread(receive_outcome, services.context, run, outcome, reporter.attempt)
        else:
            await asyncio.to_thread(receive_from_operator, services.context, reporter, run, outcome)
    return json_response({}, 202)
