"""The v1 protocol's routes for those who submit runs."""

import asyncio

from fastapi import APIRouter, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.responses import PlainTextResponse, RedirectResponse

from nexus.api.auth.policy import caller_of, changes_runs, reads_runs
from nexus.api.openapi import TEXT_ERRORS, documented, empty, text
from nexus.api.requests import V1CancelRequest, V1RunRequest, V1TagChange
from nexus.api.responses import json_response, manifest_response
from nexus.api.services import services_of
from nexus.api.submitting import IDEMPOTENCY_KEY, accept
from nexus.api.v1 import views
from nexus.api.v1.views import V1Accepted, V1Checkpoint, V1Result
from nexus.errors import InvalidRequest, NotFound
from nexus.service.cancel import cancel
from nexus.service.reading.links import payload_link
from nexus.service.runs import runs_with_tag, set_tag


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # A tag may hold slashes, and line breaks too.


register_url_convertor("any_text", _AnyText())

router = APIRouter(tags=["v1 scheduler"], responses=TEXT_ERRORS)

SUBMIT_PATH = "/algorithm/v1/run/{algorithm}"
RUN = "{algorithm}/requests/{request_id}"

_SUBMIT_PARAMETERS = [
    {"name": "algorithm", "in": "path", "required": True, "schema": {"type": "string"}},
    {
        "name": "dryRun",
        "in": "query",
        "description": "Only `true` makes a dry run.",
        "schema": {"type": "string"},
    },
    IDEMPOTENCY_KEY,
]


@router.post(SUBMIT_PATH, **documented(V1Accepted, 202, body=V1RunRequest, parameters=_SUBMIT_PARAMETERS))
@changes_runs
async def create_run(request: Request) -> Response:
    """Submits a run, and answers once the run is stored durably."""
    algorithm = request.path_params["algorithm"]
    dry_run = b"dryRun=true" in request.scope["query_string"].split(b"&")
    run_id = await accept(request, V1RunRequest, lambda body: body.as_submission(algorithm, dry_run))
    return json_response(V1Accepted(run_id), 202)


@router.get("/algorithm/v1/results/tags/{tag:any_text}", **documented(list[V1Result]))
@reads_runs
def get_tagged_results(request: Request, tag: str) -> Response:
    """Returns the status and result address of each run that has the tag."""
    context = services_of(request).context
    found = runs_with_tag(context, caller_of(request), tag)
    return json_response([views.result_of(context, run, named=True) for run in found])


@router.get(f"/algorithm/v1/results/{RUN}", **documented(V1Result))
@reads_runs
def get_run_result(request: Request, algorithm: str, request_id: str) -> Response:
    """Returns a run's status and result address."""
    services = services_of(request)
    return json_response(
        views.result_of(services.context, services.run_to_read(request, request_id, algorithm))
    )


@router.get(f"/algorithm/v1/metadata/{RUN}", **documented(V1Checkpoint))
@reads_runs
def get_run_metadata(request: Request, algorithm: str, request_id: str) -> Response:
    """Returns a run's whole record.

    An unknown run gives 400, because a 404 aborts the v1 client's process.
    """
    services = services_of(request)
    try:
        run = services.run_to_read(request, request_id, algorithm)
    except NotFound as error:
        raise InvalidRequest(str(error)) from None
    return manifest_response(views.checkpoint_of(services.context, run, caller_of(request)))


@router.post(f"/algorithm/v1/metadata/tags/{RUN}", **documented(dict[str, str], body=V1TagChange))
@changes_runs
async def replace_tag(request: Request, algorithm: str, request_id: str) -> Response:
    """Gives a run another tag."""
    services = services_of(request)
    change = await services.bodies.decode(request, V1TagChange)
    run = await asyncio.to_thread(services.run_to_change, request, request_id, algorithm)
    await asyncio.to_thread(set_tag, services.context, caller_of(request), run, change.new_tag)
    return json_response({})


@router.post(f"/algorithm/v1/cancel/{RUN}", **text(body=V1CancelRequest))
@changes_runs
async def cancel_request(request: Request, algorithm: str, request_id: str) -> Response:
    """Cancels a run."""
    services = services_of(request)
    body = await services.bodies.decode(request, V1CancelRequest)
    propagation = body.propagation
    await asyncio.to_thread(services.run_to_change, request, request_id, algorithm)
    await asyncio.to_thread(
        cancel,
        services.context,
        request_id,
        body.initiator or "",
        body.reason or "",
        propagation,
        caller_of(request),
    )
    return PlainTextResponse("")


@router.get(f"/algorithm/v1/buffer/{RUN}", **text())
@reads_runs
def get_buffered_job(request: Request, algorithm: str, request_id: str) -> Response:
    """Returns the run's Job, without credentials, as JSON in a text response."""
    services = services_of(request)
    run = services.run_to_read(request, request_id, algorithm)
    job = views.job_of(services.context, run, caller_of(request))
    return PlainTextResponse(manifest_response(job).body)


@router.get(f"/algorithm/v1/payload/{RUN}", deprecated=True, **empty(302))
@reads_runs
def redirect_to_payload(request: Request, algorithm: str, request_id: str) -> Response:
    """Redirects with 302 to the signed address of a run's payload."""
    services = services_of(request)
    return RedirectResponse(
        payload_link(services.context, services.run_to_read(request, request_id, algorithm)), 302
    )
