"""The routes on which callers upload files, and read a run's."""

import asyncio
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from msgspec import Meta, Struct

from nexus.api.auth.policy import caller_of, changes_runs, reads_runs, signed_address
from nexus.api.openapi import PROBLEMS, TEXT_ERRORS, documented
from nexus.api.requests import Body
from nexus.api.responses import json_response
from nexus.api.routes.runs import RUNS_PATH
from nexus.api.services import services_of
from nexus.api.short_ids import RunId
from nexus.api.transfers import Incoming, file_response
from nexus.credentials import file_path
from nexus.runs.files import MAX_FILES, SHA256_PATTERN, FileKind, Sha256
from nexus.service import files
from nexus.service.reading.links import file_link

router = APIRouter(tags=["files"], responses=PROBLEMS)
link_router = APIRouter(tags=["signed links"], responses=TEXT_ERRORS)

Digest = Annotated[str, Path(pattern=SHA256_PATTERN)]


class Digests(Body, forbid_unknown_fields=True):
    sha256: Annotated[list[Sha256], Meta(max_length=MAX_FILES)]


class Uploaded(Struct):
    sha256: str
    size: int


class FileSummary(Struct):
    kind: FileKind
    name: str
    sha256: str
    size: int
    uri: Annotated[str, Meta(description="A signed link, which needs no token and lasts for a day.")]


class Files(Struct):
    items: list[FileSummary]


@router.post("/api/v1/files/missing", **documented(Digests, body=Digests))
@changes_runs
async def find_missing(request: Request) -> Response:
    """Returns those of the digests whose files you have to upload before you can submit them."""
    services = services_of(request)
    body = await services.bodies.decode(request, Digests)
    missing = await asyncio.to_thread(files.missing_for, services.context, caller_of(request), body.sha256)
    return json_response(Digests(missing))


@router.put("/api/v1/files/{sha256}", **documented(Uploaded, body=bytes))
@changes_runs
async def upload_file(request: Request, sha256: Digest) -> Response:
    """Stores a file under its SHA-256. It is deleted after a day, unless a run has it by then."""
    caller = caller_of(request)
    store = partial(files.receive_upload, services_of(request).context, caller.title or "", sha256)
    content = await Incoming(request).pass_to(store, caller.name)
    return json_response(Uploaded(content.sha256, content.size))


@router.get(RUNS_PATH + "/{run_id}/files", **documented(Files))
@reads_runs
def list_files(request: Request, run_id: RunId) -> Response:
    """Lists the run's inputs, its outputs, its checkpoint and its shipped code."""
    context, run = services_of(request).context, services_of(request).run_to_read(request, run_id)
    found = files.files_of(context, run)
    items = [
        FileSummary(each.kind, each.name, each.sha256, each.size, file_link(context, run, each))
        for each in found
    ]
    return json_response(Files(items))


@router.get(RUNS_PATH + "/{run_id}/files/{sha256}", **documented(bytes))
@reads_runs
def download_file(request: Request, run_id: RunId, sha256: Digest) -> Response:
    """Returns the bytes of one of the run's files. `Range: bytes=N-` resumes a download."""
    services = services_of(request)
    return file_response(
        request, files.content_of(services.context, services.run_to_read(request, run_id), sha256)
    )


@link_router.get(file_path("{run_id}", "{sha256}"), **documented(bytes))
@signed_address
def download_linked_file(request: Request, run_id: str, sha256: str, name: str = "") -> Response:
    """A run's file, at the signed address that is its `uri`."""
    services, context = services_of(request), services_of(request).context
    context.credentials.check_link(file_path(run_id, sha256), request.query_params, context.database.clock())
    return file_response(request, files.content_of(context, services.find_run(run_id), sha256), name)
