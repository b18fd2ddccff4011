"""The catalog at one moment, and the configurations that it yields."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from nexus.catalog.manifests import Entry, ManifestProblem, Spec
from nexus.errors import InvalidRequest, suggest
from nexus.templates.code import with_callers_code
from nexus.templates.configuration import Configuration
from nexus.templates.models import (
    DEFAULT_QUEUE,
    QUEUE_KIND,
    SCHEDULE_KIND,
    TEMPLATE_KIND,
    WORKGROUP_KIND,
    QueueSpec,
    ScheduleSpec,
    TemplateSpec,
    WorkgroupRef,
    WorkgroupSpec,
)
from nexus.templates.overrides import FIELD, apply_overrides, parse_overrides
from nexus.templates.pods.checks import mismatches
from nexus.templates.tenancy import TemplateTerms, Tenant


class CatalogSnapshot:
    def __init__(self, entries: Iterable[Entry], *, copies_secrets: bool = False) -> None:
        self._copies_secrets = copies_secrets
        self.entries = list(entries)
        # Each spec comes with the folder of its file.
        self.templates: dict[str, tuple[TemplateSpec, str | None]] = {}
        self.workgroups: dict[str, WorkgroupSpec] = {}
        self.queues: dict[str, QueueSpec] = {}
        self.schedules: dict[str, ScheduleSpec] = {}
        self._problems: dict[tuple[str | None, str | None], list[ManifestProblem]] = {}

        by_name: dict[tuple[str | None, str | None], list[Entry]] = defaultdict(list)
        for entry in self.entries:
            by_name[entry.kind, entry.name].append(entry)
        for key, namesakes in by_name.items():
            first = namesakes[0]
            if problems := [problem for entry in namesakes for problem in entry.problems] or _clashes(
                namesakes
            ):
                self._problems[key] = problems
            elif first.name and isinstance(first.spec, TemplateSpec):
                self.templates[first.name] = first.spec, first.folder
            elif first.name and isinstance(first.spec, WorkgroupSpec):
                self.workgroups[first.name] = first.spec
            elif first.name and isinstance(first.spec, QueueSpec):
                self.queues[first.name] = first.spec
            elif first.name and isinstance(first.spec, ScheduleSpec):
                self.schedules[first.name] = first.spec

        self.broken = [problem for problems in self._problems.values() for problem in problems]
        # A template whose workgroup or queue is missing stays usable, because a request may name another.
        self.problems = self.broken + [
            ManifestProblem(namesakes[0].source, field, f"there is no {kind} named '{target}'")
            for key, namesakes in by_name.items()
            if key not in self._problems
            for field, kind, target in _references(namesakes[0].spec)
            if (kind, target) not in by_name and (kind, target) != (QUEUE_KIND, DEFAULT_QUEUE)
        ]
        self.terms = {
            name: TemplateTerms.of(name, spec.as_manifest(), self._workgroup_document)
            for name, (spec, _) in self.templates.items()
        }
        self.configuration = lru_cache(maxsize=256)(self._configuration)
        self.problems += [
            ManifestProblem(by_name[SCHEDULE_KIND, name][0].source, "spec.parameters", fault)
            for name, spec in self.schedules.items()
            if (fault := self._misfit(spec))
        ]

    @property
    def counts(self) -> str:
        queues = f" Queues: {len(self.queues)}." if self.queues else ""
        schedules = f" Schedules: {len(self.schedules)}." if self.schedules else ""
        return f"Templates: {len(self.templates)}. Workgroups: {len(self.workgroups)}.{queues}{schedules}"

    @property
    def broken_queues(self) -> set[str] | None:
        """Return the names of the broken queues, or None if an unreadable manifest might be any queue."""
        names = [name for _, name in self._may_be_queues()]
        return set(filter(None, names)) if all(names) else None

    @property
    def queue_problems(self) -> list[ManifestProblem]:
        return [problem for key in self._may_be_queues() for problem in self._problems[key]]

    @property
    def schedule_problems(self) -> list[ManifestProblem]:
        """A manifest whose kind is unknown may be meant as a schedule."""
        others = (TEMPLATE_KIND, WORKGROUP_KIND, QUEUE_KIND)
        return [each for key, problems in self._problems.items() if key[0] not in others for each in problems]

    def fault_of_schedule(self, name: str) -> str | None:
        """Say what is wrong with a schedule that came from a manifest, as far as the catalog can tell."""
        if problems := self.problems_of(SCHEDULE_KIND, name):
            return f"Its last good version is in force, because its manifest is broken: {problems[0]}"
        if not (spec := self.schedules.get(name)):
            return "Its manifest cannot be found. It stays in force while any manifest cannot be read."
        if spec.algorithm not in self.templates:
            return self.why_no_template(spec.algorithm, ())
        if spec.queue not in (None, DEFAULT_QUEUE, *self.queues):
            return f"There is no queue '{spec.queue}'."
        return self._misfit(spec)

    def problems_of(self, kind: str, name: str) -> list[ManifestProblem]:
        return self._problems.get((kind, name), [])

    def tenant_of(self, queue: QueueSpec, own_namespace: str) -> Tenant:
        shards = {
            shard
            for name in queue.workgroups
            if name in self.workgroups
            for shard in self.workgroups[name].shards
        }
        namespace = None if queue.namespace == own_namespace else queue.namespace
        return Tenant(namespace, tuple(queue.workgroups), tuple(queue.algorithms), tuple(sorted(shards)))

    def why_no_queue(self, name: str, known: Iterable[str]) -> str:
        return f"There is no queue '{name}'.{self._explain(QUEUE_KIND, name, known)}"

    def why_no_template(self, name: str, visible: Collection[str] | None, *, for_code: bool = False) -> str:
        """`visible` has the templates that the caller may know of, or is None if it may know of all."""
        known = [
            each
            for each, (spec, _) in self.templates.items()
            if (visible is None or each in visible)
            and (not for_code or "code" in spec.dispatch.allowed_overrides)
        ]
        why = self._explain(TEMPLATE_KIND, name, known) if visible is None else suggest(name, known)
        if visible is not None and (TEMPLATE_KIND, name) in self._problems:
            why = " Its manifest is broken, and an operator can see why."
        if for_code:
            why = (
                why
                if known
                else " No template allows `code`. An operator can add it to `dispatch.allowedOverrides`."
            )
            return f"There is no template {name[:253]} on which to run your code.{why}"
        return f"No valid configuration found for: {name[:253]}.{why}"

    def _misfit(self, schedule: ScheduleSpec) -> str | None:
        try:
            schema = self.configuration(schedule.algorithm, None).parameter_schema
        except InvalidRequest:  # A missing template or workgroup is a problem of its own.
            return None
        try:
            if schema:
                schema.check(schedule.algorithm, memoryview(msgspec.json.encode(schedule.parameters)))
        except InvalidRequest as error:
            return str(error)
        return None

    def _workgroup_document(self, name: str) -> dict[str, Any]:
        return self.workgroups[name].as_manifest() if name in self.workgroups else {}

    def _may_be_queues(self) -> list[tuple[str | None, str | None]]:
        return [key for key in self._problems if key[0] not in (TEMPLATE_KIND, WORKGROUP_KIND, SCHEDULE_KIND)]

    def _configuration(
        self,
        algorithm: str,
        overrides_document: bytes | None,
        callers_requirements: tuple[str, ...] | None = None,
        tenant: Tenant = Tenant(),  # noqa: B008
    ) -> Configuration:
        """`callers_requirements` is given, even if empty, for runs that bring their caller's code."""
        if algorithm not in self.templates:
            raise InvalidRequest(self.why_no_template(algorithm, None))
        spec, folder = self.templates[algorithm]
        overrides = parse_overrides(overrides_document) if overrides_document else None
        if overrides:
            spec = apply_overrides(spec, overrides)
        if callers_requirements is not None:
            spec = with_callers_code(algorithm, spec, callers_requirements)
        workgroup = tenant.workgroup_for(spec.workgroup_ref.name if spec.workgroup_ref else None)
        if workgroup and not spec.workgroup_ref:
            spec = spec.model_copy(update={"workgroup_ref": WorkgroupRef(name=workgroup)})
        if not tenant.allows(workgroup):
            raise InvalidRequest(
                f"This run of {algorithm} is refused: its queue may not use the workgroup {workgroup}, "
                f"only {', '.join(tenant.workgroups)}."
            )
        if workgroup and workgroup not in self.workgroups:
            known = [
                name
                for name, each in self.workgroups.items()
                if name in tenant.workgroups or not (tenant.workgroups or each.pod_template)
            ]
            why = self._explain(WORKGROUP_KIND, workgroup, known)
            raise InvalidRequest(f"No valid workgroup named '{workgroup}' was found for {algorithm}.{why}")
        configuration = Configuration(
            algorithm=algorithm,
            spec=spec,
            overrides=overrides.as_manifest() if overrides else None,
            workgroup=self.workgroups[workgroup] if workgroup else None,
            folder=folder,
        )
        if callers_requirements is not None:
            configuration = configuration.model_copy(
                update={"callers_requirements": list(callers_requirements)}
            )
        if tenant.namespace:
            configuration = configuration.model_copy(update={"namespace": tenant.namespace})
        if pod_template := configuration.workgroup and configuration.workgroup.pod_template:
            own = self.templates[algorithm][0].workgroup_ref
            # It may hold another team's Secrets, account and volumes.
            if not tenant.workgroups and workgroup != (own and own.name):
                raise InvalidRequest(
                    f"`{FIELD}.workgroupRef.name` is refused: workgroup {workgroup} has a `podTemplate`, "
                    "and so is only for the templates and the queues that name it."
                )
            for field, reason in mismatches(spec, pod_template):
                raise InvalidRequest(
                    f"Workgroup {workgroup} does not suit {algorithm}: `podTemplate.{field}` {reason}."
                )
        if overrides and overrides.workgroup_ref.name and self._copies_secrets:
            self._require_secrets_to_stay(configuration)
        return configuration

    def _require_secrets_to_stay(self, configuration: Configuration) -> None:
        """Refuse to run a template that needs Secrets on shards beyond its own workgroup.

        Sync gives a shard what its waiting runs need, so a caller could otherwise send a Secret anywhere.
        """
        own = self.templates[configuration.algorithm][0].workgroup_ref
        if own is None or not self.terms[configuration.algorithm].has_own_secrets:
            return
        allowed = self.workgroups[own.name].shards if own.name in self.workgroups else ()
        if beyond := [shard for shard in configuration.shards if shard not in allowed]:
            raise InvalidRequest(
                f"`{FIELD}.workgroupRef.name` is refused: {configuration.algorithm} uses Secrets, and its "
                f"own workgroup {own.name} does not include shard {beyond[0]}, to which they would be copied."
            )

    def _explain(self, kind: str, name: str, known: Iterable[str]) -> str:
        if problems := self._problems.get((kind, name)):
            return f" Its manifest is broken: {'; '.join(map(str, problems[:5]))}."
        # `known` may be only what the caller may know of.
        is_none = kind != QUEUE_KIND and all(entry.kind != kind for entry in self.entries)
        hint = f" There is no {kind} at all." if is_none else suggest(name, known)
        if unreadable := self._problems.get((None, None)):
            hint += f" It may be in a file that cannot be read: {unreadable[0]}."
        return hint


def _references(spec: Spec | None) -> Iterator[tuple[str, str, str]]:
    if isinstance(spec, QueueSpec):
        yield from (("spec.workgroups", WORKGROUP_KIND, name) for name in spec.workgroups)
        yield from (("spec.algorithms", TEMPLATE_KIND, name) for name in spec.algorithms)
    elif isinstance(spec, ScheduleSpec):
        yield "spec.algorithm", TEMPLATE_KIND, spec.algorithm
        if spec.queue:
            yield "spec.queue", QUEUE_KIND, spec.queue
    elif isinstance(spec, TemplateSpec):
        if spec.workgroup_ref:
            yield "spec.workgroupRef.name", WORKGROUP_KIND, spec.workgroup_ref.name
        if spec.dispatch.queue:
            yield "spec.dispatch.queue", QUEUE_KIND, spec.dispatch.queue
        yield from (("spec.dispatch.queues", QUEUE_KIND, name) for name in spec.dispatch.queues)


def _clashes(namesakes: list[Entry]) -> list[ManifestProblem]:
    """Report manifests that share a name but differ.

    All are refused, since running either one would be a guess.
    """
    first, *others = namesakes
    return [
        ManifestProblem(
            other.source, "metadata.name", f"'{other.name}' is defined differently in {first.source}"
        )
        for other in others
        if other.spec != first.spec or (other.kind == TEMPLATE_KIND and other.folder != first.folder)
    ]
