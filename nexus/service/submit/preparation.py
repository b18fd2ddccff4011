"""Checks a caller's submission and freezes its configuration, giving a run that is ready to store."""

import socket

import msgspec

from nexus.access.destinations import check_notify
from nexus.access.rights import Caller, Role, delegated_grants_of
from nexus.access.webhooks import prefix_of
from nexus.admission.lanes import Lane, owner_of
from nexus.admission.memory import with_recommended_memory
from nexus.admission.queues import escapes_quota, never_within_quota
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import Forbidden, InvalidRequest
from nexus.runner.data import files
from nexus.runs.code import Code
from nexus.runs.ids import is_short
from nexus.runs.notifications import Notify
from nexus.runs.payloads import canonical_digest, check_parameters, content_hash
from nexus.runs.records import SWEEP_PREFIX, AttemptId, Blob, Parent, Run
from nexus.runtime.context import Context
from nexus.service.permissions import require_parenting
from nexus.service.submit.attachments import Attachments
from nexus.service.submit.queue_publisher import QueuePublisher
from nexus.service.submit.schema_check import check_schema
from nexus.service.submit.sources import Sources, current_sources
from nexus.service.submit.upstreams import Upstreams
from nexus.service.tenancy import usual_queue, visible_templates, why_refused
from nexus.store.objects import CHUNK_BYTES, MAX_INLINE_BYTES
from nexus.store.queries import recommendations, runs
from nexus.store.queries.outputs import provenance
from nexus.store.queries.relations.memos import Memo
from nexus.store.queries.short_ids import full_run_id
from nexus.store.transitions.accept import Idempotency, NewRun
from nexus.templates.configuration import Configuration
from nexus.templates.models import DEFAULT_QUEUE
from nexus.templates.overrides import why_forbidden

MAX_DEPTH = 1000
MAX_DELAY_DAYS = 366
# A result that retention may be deleting at this moment is not reused.
MEMO_SHARE_OF_RETENTION = 0.9

_FILE_KEY = files.KEY.encode()
_HOST = socket.gethostname()
_NO_PARAMETERS, _NOT_KEPT = msgspec.Raw(), Blob(0)


class Submission(msgspec.Struct, frozen=True, gc=False):
    """A request for one run.

    A field that is added must default to None, or stored idempotency keys would no longer match.
    """

    algorithm: str
    parameters: msgspec.Raw
    overrides: bytes | None = None
    tag: str | None = None
    parent_id: str | None = None
    parent_algorithm: str | None = None
    dry_run: bool = False
    queue: str | None = None
    priority: int | None = None
    api_version: str | None = None
    payload_valid_for: str | None = None
    after: tuple[str, ...] | None = None
    not_before: float | None = None
    is_fresh: bool | None = None  # True bypasses memoization.
    webhook: str | None = None
    not_before_varies: bool | None = None  # True lets a repeat under the same key have another time.
    code: Code | None = None
    requirements: tuple[str, ...] | None = None
    despite_failures: bool | None = None
    notify: Notify | None = None
    schedule: str | None = None


def may_block(submission: Submission, snapshot: CatalogSnapshot) -> bool:
    """Return whether preparing the submission will touch the disk or the database, whoever makes it."""
    template = snapshot.templates.get(submission.algorithm)
    own = template and template[0].dispatch
    looks_up = own and (own.memory_growth or own.memoize_seconds or own.code)
    is_large = len(submission.parameters) > MAX_INLINE_BYTES
    brings_more = submission.code or is_large or _FILE_KEY in bytes(submission.parameters)
    return bool(brings_more or submission.parent_id or submission.after or looks_up)


class Preparer:
    """Prepares one caller's runs.

    It remembers what it has looked up, since the runs of a batch mostly ask the same. So only a preparer that
    looks nothing up may outlive its request.
    """

    def __init__(
        self,
        context: Context,
        snapshot: CatalogSnapshot,
        queues: QueuePublisher,
        caller: Caller,
        spawner: AttemptId | None,
    ) -> None:
        self._context = context
        self._snapshot = snapshot
        self._queues = queues
        self._caller = caller
        self._spawner = spawner
        self._lineages: dict[tuple[str | None, str | None, bool], tuple[Parent | None, list[Run]]] = {}
        self._sizes: dict[tuple[str, str], tuple[Configuration, str] | None] = {}
        self._image_digests: dict[str, str | None] = {}
        self._attachments = Attachments(context, caller)
        self.upstreams = Upstreams(context, caller)
        self._sources: dict[str, Sources] = {}
        self._last: tuple[Submission, NewRun] | None = None

    def prepare(
        self,
        run_id: str,
        submission: Submission,
        idempotency: Idempotency | None = None,
        *,
        keep: bool = True,
    ) -> NewRun:
        """Check a submission and return the run to store.

        With `keep`, large parameters are put in the object store.
        """
        parameters = memoryview(submission.parameters)
        rest = msgspec.structs.replace(submission, parameters=_NO_PARAMETERS)
        # The rows of a sweep differ only in their parameters, on which nothing else depends but a memo.
        if self._last and self._last[0] == rest:
            alike = self._last[1]
            check_parameters(parameters)
            check_schema(self._context.memory, alike.configuration, parameters)
        else:
            alike = self._prepare_afresh(submission)
            self._last = None if alike.memo else (rest, alike)
        return msgspec.structs.replace(
            alike,
            id=run_id,
            received_at=self._context.database.clock(),
            idempotency=idempotency,
            content_hash=content_hash(parameters),
            files=alike.files + self._attachments.among(parameters),
            payload=self._keep(run_id, parameters) if keep else _NOT_KEPT,
        )

    def _prepare_afresh(self, submission: Submission) -> NewRun:
        """Return the run without its id, its key and its payload."""
        caller, now = self._caller, self._context.database.clock()
        if submission.parent_id and is_short(submission.parent_id):
            parent_id = self._context.database.read(full_run_id, submission.parent_id, caller)
            submission = msgspec.structs.replace(submission, parent_id=parent_id)
        if submission.algorithm not in self._snapshot.templates:
            visible = visible_templates(caller, self._snapshot, self._queues.tenants)
            raise InvalidRequest(
                self._snapshot.why_no_template(submission.algorithm, visible, for_code=bool(submission.code))
            )
        parent, ancestors = self._lineage(submission)
        depth = max(ancestor.depth for ancestor in ancestors) + 1 if ancestors else 0
        if depth > MAX_DEPTH:
            raise InvalidRequest(f"Runs may be nested at most {MAX_DEPTH} deep.")
        queue = self._queue_of(submission, ancestors[0].queue if ancestors else DEFAULT_QUEUE)
        requirements = (submission.requirements or ()) if submission.code else None
        configuration = self._snapshot.configuration(
            submission.algorithm, submission.overrides, requirements, self._queues.tenants[queue]
        )
        parameters, dispatch = memoryview(submission.parameters), configuration.spec.dispatch
        check_parameters(parameters)
        check_schema(self._context.memory, configuration, parameters)
        self._check_fit(configuration, queue)
        self._check_conditions(submission, now)
        after = self.upstreams.resolve(submission.after) if submission.after else ()
        if submission.despite_failures and not any(each.startswith(SWEEP_PREFIX) for each in after):
            raise InvalidRequest("`despiteFailures` is for a run that comes `after` a sweep.")
        code = self._attachments.code_for(configuration, submission.code)
        priority = dispatch.priority if submission.priority is None else submission.priority
        if dispatch.forbids("priority"):
            if (priority or 0) != (dispatch.priority or 0):
                raise InvalidRequest(why_forbidden("priority"))
        elif priority is None and ancestors:
            priority = ancestors[0].priority
        memo, remark = None, None
        # A run with `after` or a scheduled time has inputs besides its parameters.
        if dispatch.memoize_seconds and not (submission.after or submission.schedule or submission.dry_run):
            memo, remark = self._memo(submission, configuration, code, queue, now)
        if dispatch.memory_growth and (sized := self._sized(configuration, queue)):
            configuration, remark = sized[0], " ".join(filter(None, (remark, sized[1])))
        grants, owner = delegated_grants_of(caller.grants), ""
        if configuration.is_pooled:
            owner = owner_of(caller.name, grants, memo.key.partition(" ")[2] if memo else "")
        return NewRun(
            id="",
            configuration=configuration,
            payload=_NOT_KEPT,
            content_hash="",
            queue=queue,
            lane=Lane.of(queue, configuration, depth, owner).key,
            received_at=now,
            received_by_host=_HOST,
            priority=priority or 0,
            tag=submission.tag,
            dry_run=submission.dry_run,
            parent=parent,
            spawned_by=self._spawner.run_id if self._spawner else None,
            depth=depth,
            api_version=submission.api_version,
            payload_valid_for=submission.payload_valid_for,
            submitted_by=caller.name,
            delegated_grants=grants,
            after=after,
            despite_failures=bool(submission.despite_failures),
            code=msgspec.json.encode(code).decode() if code else None,
            files=tuple(code.attachments) if code else (),
            uploader=self._attachments.uploader,
            not_before=submission.not_before if (submission.not_before or 0) > now else None,
            memo=memo,
            webhook=submission.webhook,
            remark=remark,
            schedule=submission.schedule,
            notify=submission.notify,
        )

    def _queue_of(self, submission: Submission, inherited: str) -> str:
        caller, tenants = self._caller, self._queues.tenants
        template = self._snapshot.terms[submission.algorithm]
        queue = submission.queue or template.queue or usual_queue(caller, template, tenants, inherited)
        if not submission.queue and not caller.holds(Role.SUBMITTER, template.name, queue):
            # The template's queue may be another team's, so the refusal does not name it.
            raise Forbidden(
                f"{caller} may not submit {template.name} to its usual queue. Name one of your own."
            )
        if queue in tenants and tenants[queue].is_retired:
            raise InvalidRequest(f"There is no queue '{queue}' any longer, because its manifest was deleted.")
        if queue not in self._queues.limits:
            known = [name for name in self._queues.limits if caller.holds(Role.VIEWER, template.name, name)]
            raise InvalidRequest(self._snapshot.why_no_queue(queue, known))
        if why := why_refused(caller, template, queue, tenants):
            raise Forbidden(f"Queue {queue} may not run {template.name}: {why}.")
        return queue

    def _check_fit(self, configuration: Configuration, queue: str) -> None:
        limits = self._queues.limits.get(queue)
        if limits and (never := never_within_quota(queue, limits, configuration)):
            raise InvalidRequest(f"This run of {configuration.algorithm} could never start: {never}.")
        template, _ = self._snapshot.templates[configuration.algorithm]
        if limits and (why := escapes_quota(queue, limits, configuration.spec, template)):
            raise InvalidRequest(f"This run of {configuration.algorithm} is refused: {why}.")

    def _check_conditions(self, submission: Submission, now: float) -> None:
        if submission.notify:
            check_notify(submission.notify, self._context.destinations, self._caller)
        if submission.webhook is not None:
            prefix_of(submission.webhook, self._context.webhook_prefixes)
        if submission.not_before and submission.not_before > now + MAX_DELAY_DAYS * 86_400:
            raise InvalidRequest(f"`notBefore` is more than {MAX_DELAY_DAYS} days away.")

    def _memo(
        self, submission: Submission, configuration: Configuration, code: Code | None, queue: str, now: float
    ) -> tuple[Memo | None, str | None]:
        """Return the run's memo, or else a line for its history that says why it has none."""
        if configuration.id not in self._sources:
            self._sources[configuration.id] = current_sources(self._context, configuration)
            image = configuration.spec.container.reference
            self._image_digests[configuration.id] = self._context.database.read(
                provenance.latest_digest, image
            )
        sources = self._sources[configuration.id]
        if unknown := sources.unknown:
            return None, f"It is not memoized, because Nexus cannot tell the version of {unknown[0]}."
        # The rights are in the key too, because the algorithm acts with them.
        scope = [configuration.id, queue, self._caller.name, delegated_grants_of(self._caller.grants)]
        scope += [code.identity] if code else []
        period = min(
            configuration.spec.dispatch.memoize_seconds or 0,
            self._context.periods.retention * MEMO_SHARE_OF_RETENTION,
        )
        may_reuse = not submission.is_fresh and (submission.not_before or 0) <= now
        key = canonical_digest(memoryview(submission.parameters), *scope) + sources.key
        return Memo(key, now - period if may_reuse else None, self._image_digests[configuration.id]), None

    def _sized(self, configuration: Configuration, queue: str) -> tuple[Configuration, str] | None:
        if (key := (configuration.id, queue)) not in self._sizes:
            version = configuration.algorithm, configuration.spec.container.reference
            enough = self._context.database.read(recommendations.memory_for, *version)
            self._sizes[key] = with_recommended_memory(
                configuration, enough, self._queues.limits.get(queue, {})
            )
        return self._sizes[key]

    def _lineage(self, submission: Submission) -> tuple[Parent | None, list[Run]]:
        """Return the parent, and the stored runs that the new run descends from, with the parent first."""
        if not (submission.parent_id or self._spawner):
            return None, []
        key = submission.parent_id, submission.parent_algorithm, submission.dry_run
        if key not in self._lineages:
            self._lineages[key] = self._look_up_lineage(*key)
        return self._lineages[key]

    def _look_up_lineage(
        self, parent_id: str | None, algorithm: str | None, is_dry_run: bool
    ) -> tuple[Parent | None, list[Run]]:
        spawner = self._spawner
        wanted = [run_id for run_id in (parent_id, spawner.run_id if spawner else None) if run_id]
        found = self._context.database.read(runs.get_many, wanted)
        parent = None
        if parent_id in found:
            require_parenting(self._context.database, self._caller, found[parent_id])
        if parent_id and algorithm and is_dry_run:
            parent = Parent(algorithm, parent_id)
        elif parent_id:
            if parent_id not in found:
                raise InvalidRequest(f"The parent is unknown: there is no run {parent_id}.")
            parent = Parent(found[parent_id].algorithm, parent_id)
            if algorithm not in (None, parent.algorithm):
                raise InvalidRequest(
                    f"The parent {parent_id} is a run of {parent.algorithm}, not {algorithm}."
                )
        if spawner and not (spawner.run_id in found and found[spawner.run_id].is_live(spawner)):
            raise Forbidden(f"The attempt of run {spawner.run_id} has ended, so it can submit no more runs.")
        return parent, [found[run_id] for run_id in wanted if run_id in found]

    def _keep(self, run_id: str, parameters: memoryview) -> Blob:
        size = len(parameters)
        if size <= MAX_INLINE_BYTES:
            return Blob(size, body=bytes(parameters))
        key = f"{run_id}.payload"
        self._context.objects.put(
            key, (parameters[at : at + CHUNK_BYTES] for at in range(0, size, CHUNK_BYTES))
        )
        return Blob(size, key=key)


def require_right(caller: Caller, algorithm: str, queue: str | None) -> None:
    if not caller.holds(Role.SUBMITTER, algorithm, queue):
        raise Forbidden(
            f"{caller} may not submit {algorithm[:253]}" + (f" to the queue {queue}." if queue else ".")
        )
