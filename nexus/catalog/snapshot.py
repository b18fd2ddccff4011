"""The catalog at one moment, and the configurations that it yields."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from nexus.catalog.manifests import Entry, ManifestProblem
from nexus.errors import InvalidRequest, suggest
from nexus.templates.configuration import Configuration
from nexus.templates.models import TEMPLATE_KIND, WORKGROUP_KIND, TemplateSpec, WorkgroupSpec
from nexus.templates.overrides import apply_overrides, parse_overrides


class Snapshot:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.templates: dict[str, tuple[TemplateSpec, str | None]] = {}  # With the folder of its file.
        self.workgroups: dict[str, WorkgroupSpec] = {}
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

        self.broken = [problem for problems in self._problems.values() for problem in problems]
        # A template whose workgroup is missing stays usable: a request may name another.
        self.problems = self.broken + [
            ManifestProblem(
                by_name[TEMPLATE_KIND, name][0].source,
                "spec.workgroupRef.name",
                f"there is no {WORKGROUP_KIND} named '{spec.workgroup_ref.name}'",
            )
            for name, (spec, _) in self.templates.items()
            if spec.workgroup_ref and (WORKGROUP_KIND, spec.workgroup_ref.name) not in by_name
        ]
        self.configuration = lru_cache(maxsize=256)(self._configuration)

    def _configuration(self, algorithm: str, overrides_document: bytes | None) -> Configuration:
        if algorithm not in self.templates:
            why = self._explain(TEMPLATE_KIND, algorithm, self.templates)
            raise InvalidRequest(f"No valid configuration found for: {algorithm[:253]}.{why}")
        spec, folder = self.templates[algorithm]
        overrides = parse_overrides(overrides_document) if overrides_document else None
        if overrides:
            spec = apply_overrides(spec, overrides)
        workgroup = spec.workgroup_ref.name if spec.workgroup_ref else None
        if workgroup and workgroup not in self.workgroups:
            why = self._explain(WORKGROUP_KIND, workgroup, self.workgroups)
            raise InvalidRequest(f"No valid workgroup named '{workgroup}' was found for {algorithm}.{why}")
        return Configuration(
            algorithm=algorithm,
            spec=spec,
            overrides=overrides.as_manifest() if overrides else None,
            workgroup=self.workgroups[workgroup] if workgroup else None,
            folder=folder,
        )

    def _explain(self, kind: str, name: str, known: Iterable[str]) -> str:
        if problems := self._problems.get((kind, name)):
            return f" Its manifest is broken: {'; '.join(map(str, problems[:5]))}."
        hint = suggest(name, known) or f" There is no {kind} at all."
        if unreadable := self._problems.get((None, None)):
            hint += f" It may be in a file that cannot be read: {unreadable[0]}."
        return hint


def _clashes(namesakes: list[Entry]) -> list[ManifestProblem]:
    """Copies that differ are all refused, since running either one would be a guess."""
    first, *others = namesakes
    return [
        ManifestProblem(
            other.source, "metadata.name", f"'{other.name}' is defined differently in {first.source}"
        )
        for other in others
        if other.spec != first.spec or (other.kind == TEMPLATE_KIND and other.folder != first.folder)
    ]
