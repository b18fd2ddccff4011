"""Finds the code and the files that come with a submission, and checks the caller's right to them."""

from pathlib import Path

from nexus.access.rights import Caller
from nexus.errors import Forbidden, InvalidRequest
from nexus.runner.code.versions import commit_of
from nexus.runner.data.files import chunks_of, references_in
from nexus.runs.code import Code
from nexus.runs.files import MAX_FILES, Attachment, FileKind, not_uploaded
from nexus.runtime.context import Context
from nexus.service.files import receive_upload, valid_name
from nexus.shipping.archive import Archive, archive_of
from nexus.store.queries.outputs import files
from nexus.store.transitions.files import TEMPLATES
from nexus.templates.code import has_only_callers_code
from nexus.templates.configuration import Configuration


class Attachments:
    """Serves the runs of one request, which mostly share their code and their files."""

    def __init__(self, context: Context, caller: Caller) -> None:
        self.uploader = files.owner_of(caller)
        self._context = context
        self._caller = caller
        self._usable: set[str] = set()
        self._own_code: dict[str, Code] = {}

    def code_for(self, configuration: Configuration, callers: Code | None) -> Code | None:
        if callers:
            if self._caller.name is None:
                raise Forbidden("Running your own code needs authentication. Start the server with --auth.")
            self._require_usable(callers.attachments)
            return callers
        if has_only_callers_code(configuration.spec):
            raise InvalidRequest(
                f"Template {configuration.algorithm} has no code of its own. Submit a function to it, "
                "as with `nexus run FILE.py:FUNCTION`."
            )
        if configuration.ships_code and configuration.algorithm not in self._own_code:
            self._own_code[configuration.algorithm] = self._store_own_code(configuration)
        return self._own_code.get(configuration.algorithm) if configuration.ships_code else None

    def among(self, parameters: memoryview) -> tuple[Attachment, ...]:
        if not (references := references_in(parameters)):
            return ()
        found = {Attachment(FileKind.INPUT, valid_name(name), sha256): None for sha256, name in references}
        if len(found) > MAX_FILES:
            raise InvalidRequest(f"A run may have {MAX_FILES:,} files among its parameters.")
        self._require_usable(list(found))
        return tuple(found)

    def _require_usable(self, wanted: list[Attachment]) -> None:
        if unknown := {each.sha256 for each in wanted} - self._usable:
            usable = self._context.database.read(files.usable_by, self._caller, unknown)
            self._usable.update(each.sha256 for each in usable)
        for each in wanted:
            if each.sha256 not in self._usable:
                raise InvalidRequest(not_uploaded(each.name))

    def _store_own_code(self, configuration: Configuration) -> Code:
        context, archive = self._context, own_archive(configuration)
        stored = context.database.read(files.content, archive.sha256)
        if not (stored and context.objects.has(stored.key)):
            receive_upload(context, TEMPLATES, archive.sha256, chunks_of(archive.path))
        commit = commit_of(str(_own_folder(configuration)))
        return Code(archive.sha256, function=configuration.spec.dispatch.function, **commit)


def own_archive(configuration: Configuration) -> Archive:
    """Pack the code of a template that ships its own."""
    return archive_of(_own_folder(configuration))


def _own_folder(configuration: Configuration) -> Path:
    code = configuration.spec.dispatch.code
    assert configuration.folder
    assert code
    return Path(configuration.folder, code.path or "").resolve()
