"""Receives files, and finds them for those who may read them."""

import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence

from nexus.access.rights import Caller
from nexus.errors import Forbidden, InvalidRequest, NotFound
from nexus.runner.data.files import check_name
from nexus.runs.files import Content, FileKind, StoredFile
from nexus.runs.records import AttemptId, Run
from nexus.runtime.context import Context
from nexus.service.attempts.reports import attempt_has_ended, require_live
from nexus.service.runs import find_run
from nexus.store.database import Transaction
from nexus.store.objects import discard
from nexus.store.queries.outputs import files
from nexus.store.queries.relations import dependencies
from nexus.store.transitions import files as transitions
from nexus.store.transitions.files import UPLOAD_SECONDS

ENVIRONMENT_SECONDS = 7 * 86_400  # An environment is kept this long after a runner last asked for it.

# It takes the new content, and the key of an earlier copy that the store has lost. It returns the key in use.
_Record = Callable[[Transaction, Content, str | None], str | None]


def missing_for(context: Context, caller: Caller, digests: Sequence[str]) -> list[str]:
    """Return the contents that the caller has to upload. The others are kept for its submission.

    The answer is the same for a content that does not exist and for one that the caller may not use.
    """
    usable = context.database.read(files.usable_by, caller, set(digests))
    stored = [each.sha256 for each in usable if context.objects.has(each.key)]
    if stored:
        stored = list(context.write(transitions.keep_for, files.owner_of(caller), stored, UPLOAD_SECONDS))
    return sorted(set(digests).difference(stored))


def receive_upload(
    context: Context, owner: str, sha256: str | None, chunks: Iterable[bytes], seconds: float = UPLOAD_SECONDS
) -> Content:
    def record(tx: Transaction, new: Content, lost_key: str | None) -> str:
        return transitions.add_upload(tx, owner, new, lost_key, seconds)

    content = _receive(context, sha256, chunks, record)
    assert content
    return content


def receive_from_attempt(
    context: Context,
    attempt: AttemptId,
    kind: FileKind,
    name: str,
    sha256: str | None,
    chunks: Iterable[bytes],
) -> StoredFile:
    def record(tx: Transaction, new: Content, lost_key: str | None) -> str | None:
        return transitions.save(tx, attempt, kind, name, new, lost_key)

    if not (content := _receive(context, sha256, chunks, record)):
        raise attempt_has_ended(attempt)
    return StoredFile(kind, name, content.sha256, content.size)


def run_at_work(context: Context, attempt: AttemptId) -> Run:
    run = find_run(context, attempt.run_id)
    require_live(run, attempt)
    if run.stage.is_final:
        raise Forbidden(f"Run {run.id} has finished. Files, checkpoints and reports go before the result.")
    return run


def valid_name(name: str) -> str:
    try:
        return check_name(name)
    except ValueError as error:
        raise InvalidRequest(f"{error}.") from None


def files_of(context: Context, run: Run) -> list[StoredFile]:
    return context.database.read(files.of_run, run)


def content_of(context: Context, run: Run, sha256: str, kind: FileKind | None = None) -> Content:
    if not (content := context.database.read(files.content_of, run, sha256, kind)):
        raise NotFound(f"Run {run.id} has no file with the digest {sha256}.")
    return content


def output_of_upstream(context: Context, run: Run, upstream_id: str, sha256: str) -> Content:
    upstream = find_run(context, upstream_id)
    if not context.database.read(dependencies.comes_after, run.id, upstream):
        raise Forbidden(f"Run {run.id} does not come after run {upstream_id}.")
    return content_of(context, upstream, sha256, FileKind.OUTPUT)


def environment_owner(context: Context, run: Run, key: str) -> str:
    """Installed packages are code, so an environment is shared only among runs that trust each other."""
    configuration = context.configuration(run.configuration_id)
    if not configuration.requirements or (run.attempt and run.attempt.runner_id):
        raise Forbidden(f"Run {run.id} installs no requirements.")
    scope = (
        run.algorithm,
        configuration.spec.container.reference,
        run.queue,
        run.submitted_by,
        run.delegated_grants,
    )
    return (
        f"environment {hashlib.sha256(repr((*scope, configuration.requirements, key)).encode()).hexdigest()}"
    )


def stored_environment(context: Context, owner: str) -> Content:
    content = context.database.read(files.upload_of, owner)
    is_stored = content and context.objects.has(content.key)
    if (
        content
        and is_stored
        and context.write(transitions.keep_for, owner, [content.sha256], ENVIRONMENT_SECONDS)
    ):
        return content
    raise NotFound("These requirements have not been installed before.")


def _receive(
    context: Context, sha256: str | None, chunks: Iterable[bytes], record: _Record
) -> Content | None:
    """The object is written before the row that refers to it. If the commit is in doubt, it stays."""
    key, checked = f"{uuid.uuid4()}.content", _Checked(chunks, sha256)
    try:
        context.objects.put(key, checked)
    except Exception as error:
        raise checked.error or error from None  # A store would call the caller's fault its own.
    new = Content(checked.digest.hexdigest(), checked.size, key)
    earlier = context.database.read(files.content, new.sha256)
    lost_key = earlier.key if earlier and not context.objects.has(earlier.key) else None
    try:
        key_in_use = context.write(record, new, lost_key)
    except InvalidRequest:
        discard(context.objects, key)
        raise
    if key_in_use != key:
        discard(context.objects, key)
    return new if key_in_use else None


class _Checked:
    """Passes chunks on, and fails before their end if they do not have the digest that was announced."""

    def __init__(self, chunks: Iterable[bytes], sha256: str | None) -> None:
        self.digest = hashlib.sha256()
        self.size = 0
        self.error: Exception | None = None
        self._chunks = chunks
        self._sha256 = sha256

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._chunks:
                self.digest.update(chunk)
                self.size += len(chunk)
                yield chunk
            if self._sha256 not in (None, self.digest.hexdigest()):
                raise InvalidRequest(
                    f"The bytes do not have the SHA-256 {self._sha256}. Did the file change meanwhile?"
                )
        except Exception as error:
            self.error = error
            raise
