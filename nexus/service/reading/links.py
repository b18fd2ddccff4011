"""Builds a run's links, which are signed afresh each time that the run is read."""

from urllib.parse import urlencode

from nexus.credentials import file_path, payload_path, result_path
from nexus.runs.files import StoredFile
from nexus.runs.records import Run
from nexus.runtime.context import Context
from nexus.templates.models import PayloadConfiguration
from nexus.templates.units import parse_duration

RESULT_LINK_SECONDS = 24 * 3600


def payload_link(context: Context, run: Run) -> str:
    settings = PayloadConfiguration()
    if context.is_readable(run.configuration_id, run.queue):
        settings = context.configuration(run.configuration_id).spec.payload_configuration
    valid_for = parse_duration(run.payload_valid_for or settings.payload_valid_for)
    path = payload_path(run.algorithm, run.id)
    return context.credentials.link(path, context.database.clock(), valid_for, run.content_hash)


def result_link(context: Context, run: Run) -> str | None:
    """Return a link to the stored result, or else whatever address the algorithm reported."""
    if not run.has_stored_result:
        return run.result_uri
    path = result_path(run.algorithm, run.id)
    return context.credentials.link(path, context.database.clock(), RESULT_LINK_SECONDS)


def file_link(context: Context, run: Run, file: StoredFile) -> str:
    """The link stays the same for an hour, so that a page which is refreshed keeps its images."""
    hour = context.database.clock() // 3600 * 3600
    link = context.credentials.link(file_path(run.id, file.sha256), hour, RESULT_LINK_SECONDS + 3600)
    return f"{link}&{urlencode({'name': file.name})}"
