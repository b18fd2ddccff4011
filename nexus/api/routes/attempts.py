"""The routes on which a running attempt reads its inputs, and stores files, checkpoints and reports."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Meta, Struct
from starlette.responses import StreamingResponse

from nexus.api.auth.policy import signed_address
from nexus.api.bodies import MAX_CONTROL_BODY, Upload, decode
from nexus.api.openapi import TEXT_ERRORS, documented, empty
from nexus.api.responses import json_response
from nexus.api.routes.files import Digest, Uploaded
from nexus.api.services import services_of
from nexus.api.transfers import Incoming, file_response
from nexus.errors import Conflict, NotFound
from nexus.runner.current import BYTES_CHECKPOINT
from nexus.runner.reporting import MAX_BATCH
from nexus.runs.files import SHA256_PATTERN, FileKind, StoredFile
from nexus.runs.records import AttemptId, Run
from nexus.runs.reports import Values
from nexus.service import files
from nexus.service.attempts.inputs import InputPage, all_upstreams, page_of_inputs
from nexus.service.attempts.progress import receive_reports
from nexus.service.attempts.reports import require_live
from nexus.service.reading.links import result_link

router = APIRouter(prefix="/attempts/{token}", tags=["attempts"], responses=TEXT_ERRORS)

Announced = Annotated[
    str | None, Query(pattern=SHA256_PATTERN, description="The upload is refused unless it has this digest.")
]
Reports = Values | Annotated[list[Values], Meta(max_length=MAX_BATCH)]


class Upstream(Struct, rename="camel"):
    id: str
    algorithm: str
    result_stored: bool
    result_uri: str | None


class OwnFiles(Struct):
    items: list[StoredFile]


@router.get("/after", **documented(list[Upstream]))
@signed_address
def list_upstreams(request: Request, token: str) -> Response:
    """The runs that this one was to start after, in the order given, with their results' addresses.

    A sweep stands for its rows that succeeded.
    """
    context, run = services_of(request).context, _live_run(request, token)

    def pieces() -> Iterator[bytes]:
        separator = b"["
        for page in filter(None, all_upstreams(context, run)):
            found = [
                Upstream(each.id, each.algorithm, each.has_stored_result, result_link(context, each))
                for each in page
            ]
            yield separator + msgspec.json.encode(found)[1:-1]
            separator = b","
        yield b"]" if separator == b"," else b"[]"

    return StreamingResponse(pieces(), media_type="application/json")


@router.get("/inputs", **documented(InputPage))
@signed_address
def read_inputs(
    request: Request, token: str, cursor: Annotated[str, Query(pattern=r"^([0-9]{1,9}-[0-9]{1,18})?$")] = ""
) -> Response:
    """The same runs a page at a time, with their small results. Pass `nextCursor` as `cursor`."""
    position, row = map(int, (cursor or "0-0").split("-"))
    return json_response(
        page_of_inputs(services_of(request).context, _live_run(request, token), (position, row))
    )


@router.get("/files", **documented(OwnFiles))
@signed_address
def list_own_files(request: Request, token: str) -> Response:
    """Lists the run's files. This is `NEXUS_FILES_URL`."""
    return json_response(OwnFiles(files.files_of(services_of(request).context, _live_run(request, token))))


@router.get("/files/{name:path}", **documented(bytes))
@signed_address
def download_input(request: Request, token: str, name: str) -> Response:
    """Returns the file of this name among the run's parameters."""
    context, run = services_of(request).context, _live_run(request, token)
    found = [
        each for each in files.files_of(context, run) if (each.kind, each.name) == (FileKind.INPUT, name)
    ]
    if not found:
        raise NotFound(f"The run's parameters have no file {name[:100]!r}.")
    if len(found) > 1:
        raise Conflict(f"Several of the run's files have the name {name!r}. Fetch one by its digest.")
    return file_response(request, files.content_of(context, run, found[0].sha256))


@router.put("/files/{name:path}", **documented(StoredFile, body=bytes))
@router.post("/files/{name:path}", **documented(StoredFile, body=bytes))
@signed_address
async def upload_output(request: Request, token: str, name: str, sha256: Announced = None) -> Response:
    """Stores the body as an output of the run, in place of any with this name."""
    return await _save(request, token, FileKind.OUTPUT, name, sha256)


@router.get("/contents/{sha256}", **documented(bytes))
@signed_address
def download_content(
    request: Request, token: str, sha256: Digest, run: str | None = None, environment: str | None = None
) -> Response:
    """Returns one of the run's files by its digest.

    With `run`, it is an output of a run that this one comes after.
    """
    context, own = services_of(request).context, _live_run(request, token)
    if environment:
        content = files.stored_environment(context, files.environment_owner(context, own, environment))
    else:
        content = (
            files.output_of_upstream(context, own, run, sha256)
            if run
            else files.content_of(context, own, sha256)
        )
    if content.sha256 != sha256:
        raise NotFound("The environment has been replaced.")
    return file_response(request, content)


@router.get("/checkpoint", **documented(bytes))
@signed_address
def download_checkpoint(request: Request, token: str) -> Response:
    """Returns the run's latest checkpoint, or 204 if it has none. This is `NEXUS_CHECKPOINT_URL`."""
    context, run = services_of(request).context, _live_run(request, token)
    for each in files.files_of(context, run):
        if each.kind is FileKind.CHECKPOINT:
            return file_response(request, files.content_of(context, run, each.sha256))
    return Response(status_code=204)


@router.put("/checkpoint", **documented(StoredFile, body=bytes))
@router.post("/checkpoint", **documented(StoredFile, body=bytes))
@signed_address
async def upload_checkpoint(
    request: Request, token: str, name: str = BYTES_CHECKPOINT, sha256: Announced = None
) -> Response:
    """Stores the body in place of the run's last checkpoint."""
    return await _save(request, token, FileKind.CHECKPOINT, name, sha256)


@router.post("/reports", **empty(204, body=Reports))
@signed_address
async def report_progress(
    request: Request,
    token: str,
    key: Annotated[
        str | None, Query(max_length=64, description="A repeat with the same key adds nothing.")
    ] = None,
) -> Response:
    """Records progress and metrics: an object of values, or a list of such. This is `NEXUS_REPORT_URL`."""
    services, attempt = services_of(request), _attempt(request, token)
    with Upload(services.bodies, request, MAX_CONTROL_BODY) as upload:
        body = decode(await upload.read(), Reports)  # type: ignore[arg-type,var-annotated]
        batch = body if isinstance(body, list) else [body]
        await asyncio.to_thread(receive_reports, services.context, attempt, batch, key)
    return Response(status_code=204)


@router.get("/environments/{key}", **documented(Uploaded))
@signed_address
def find_environment(request: Request, token: str, key: str) -> Response:
    """Returns the digest of the requirements that an earlier pod installed. This is for Nexus's own use."""
    context = services_of(request).context
    content = files.stored_environment(
        context, files.environment_owner(context, _live_run(request, token), key)
    )
    return json_response(Uploaded(content.sha256, content.size))


@router.put("/environments/{key}", **documented(Uploaded, body=bytes))
@signed_address
async def upload_environment(request: Request, token: str, key: str) -> Response:
    """Stores installed requirements for later pods. This is for Nexus's own use."""
    context, incoming = services_of(request).context, Incoming(request)
    owner = await asyncio.to_thread(lambda: files.environment_owner(context, _live_run(request, token), key))
    store = partial(files.receive_upload, context, owner, None, seconds=files.ENVIRONMENT_SECONDS)
    content = await incoming.pass_to(store, owner)
    return json_response(Uploaded(content.sha256, content.size))


def _attempt(request: Request, token: str) -> AttemptId:
    return services_of(request).context.credentials.attempt_of_token(token)


def _live_run(request: Request, token: str) -> Run:
    attempt = _attempt(request, token)
    require_live(run := services_of(request).find_run(attempt.run_id), attempt)
    return run


async def _save(request: Request, token: str, kind: FileKind, name: str, sha256: str | None) -> Response:
    context, incoming, attempt = services_of(request).context, Incoming(request), _attempt(request, token)
    run = await asyncio.to_thread(files.run_at_work, context, attempt)
    store = partial(files.receive_from_attempt, context, attempt, kind, files.valid_name(name), sha256)
    return json_response(await incoming.pass_to(store, run.submitted_by))
