"""The catalog at one moment, and the configurations that it yields."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from nexus.catalog.manifests import Entry, ManifestProblem
from nexus.errors import InvalidRequest, suggest
from nexus.templates.code import with_callers_code
from nexus.templates.configuration import Configuration
from nexus.templates.models import (
    DEFAULT_QUEUE,
    QUEUE_KIND,
    TEMPLATE_KIND,
    WORKGROUP_KIND,
    QueueSpec,
    TemplateSpec,
    WorkgroupSpec,
)
from nexus.templates.needs import SECRET, kind_and_name
from nexus.templates.overrides import FIELD, apply_overrides, parse_overrides


class Snapshot:
    def __init__(self, entries: Iterable[Entry], *, copies_secrets: bool = False) -> None:
        self._copies_secrets = copies_secrets
        # Each spec comes with the folder of its file.
        self.templates: dict[str, tuple[TemplateSpec, str | None]] = {}
        self.workgroups: dict[str, WorkgroupSpec] = {}
        self.queues: dict[str, QueueSpec] = {}
        self._problems: dict[tuple[str | None, str | None], list[ManifestProblem]] = {}

        by_name: dict[tuple[str | None, str | None], list[Entry]] = defaultdict(list)
        for entry in entries:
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

        self.broken = [problem for problems in self._problems.values() for problem in problems]
        # A template whose workgroup or queue is missing stays usable, because a request may name another.
        self.problems = self.broken + [
            ManifestProblem(
                by_name[TEMPLATE_KIND, name][0].source, field, f"there is no {kind} named '{target}'"
            )
            for name, (spec, _) in self.templates.items()
            for field, kind, target in _references(spec)
            if (kind, target) not in by_name
        ]
        self.configuration = lru_cache(maxsize=256)(self._configuration)

    @property
    def counts(self) -> str:
        queues = f" Queues: {len(self.queues)}." if self.queues else ""
        return f"Templates: {len(self.templates)}. Workgroups: {len(self.workgroups)}.{queues}"

    @property
    def broken_queues(self) -> set[str] | None:
        """Return the names of the broken queues, or None if an unreadable manifest might be any queue."""
        names = [name for _, name in self._may_be_queues()]
        return set(filter(None, names)) if all(names) else None

    @property
    def queue_problems(self) -> list[ManifestProblem]:
        return [problem for key in self._may_be_queues() for problem in self._problems[key]]

    def why_no_queue(self, name: str, known: Iterable[str]) -> str:
        return f"There is no queue '{name}'.{self._explain(QUEUE_KIND, name, known)}"

    def _may_be_queues(self) -> list[tuple[str | None, str | None]]:
        return [key for key in self._problems if key[0] not in (TEMPLATE_KIND, WORKGROUP_KIND)]

    def require_template(self, algorithm: str) -> None:
        if algorithm not in self.templates:
            why = self._explain(TEMPLATE_KIND, algorithm, self.templates)
            raise InvalidRequest(f"No valid configuration found for: {algorithm[:253]}.{why}")

    def _configuration(
        self,
        algorithm: str,
        overrides_document: bytes | None,
        callers_requirements: tuple[str, ...] | None = None,
    ) -> Configuration:
        """`callers_requirements` is given, even if empty, for runs that bring their caller's code."""
        if callers_requirements is not None and algorithm not in self.templates:
            open_ones = [
                name
                for name, (spec, _) in self.templates.items()
                if "code" in spec.dispatch.allowed_overrides
            ]
            why = (
                self._explain(TEMPLATE_KIND, algorithm, open_ones)
                if open_ones
                else " No template allows `code`."
            )
            raise InvalidRequest(f"There is no template {algorithm[:253]} on which to run your code.{why}")
        self.require_template(algorithm)
        spec, folder = self.templates[algorithm]
        overrides = parse_overrides(overrides_document) if overrides_document else None
        if overrides:
            spec = apply_overrides(spec, overrides)
        if callers_requirements is not None:
            spec = with_callers_code(algorithm, spec, callers_requirements)
        workgroup = spec.workgroup_ref.name if spec.workgroup_ref else None
        if workgroup and workgroup not in self.workgroups:
            why = self._explain(WORKGROUP_KIND, workgroup, self.workgroups)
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
        if overrides and overrides.workgroup_ref.name and self._copies_secrets:
            self._require_secrets_to_stay(configuration)
        return configuration

    def _require_secrets_to_stay(self, configuration: Configuration) -> None:
        """Refuse to run a template that needs Secrets on shards beyond its own workgroup.

        Sync gives a shard what its waiting runs need, so a caller could otherwise send a Secret anywhere.
        """
        own = self.templates[configuration.algorithm][0].workgroup_ref
        if own is None or not any(kind_and_name(item)[0] == SECRET for item in configuration.needs):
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
        hint = suggest(name, known) or f" There is no {kind} at all."
        if unreadable := self._problems.get((None, None)):
            hint += f" It may be in a file that cannot be read: {unreadable[0]}."
        return hint


def _references(spec: TemplateSpec) -> Iterator[tuple[str, str, str]]:
    if spec.workgroup_ref:
        yield "spec.workgroupRef.name", WORKGROUP_KIND, spec.workgroup_ref.name
    if spec.dispatch.queue and spec.dispatch.queue != DEFAULT_QUEUE:
        yield "spec.dispatch.queue", QUEUE_KIND, spec.dispatch.queue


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
