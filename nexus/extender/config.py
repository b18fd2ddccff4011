"""Reads the `--config-file`, which is either pipego's or one of our own placement files."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from nexus.errors import suggest
from nexus.extender.pipego_plugins import FILTERS, SCORERS, InRange
from nexus.placement.plugins import Enabled, Policy
from nexus.plugins.fetchers import LocalHost, MetalFlow
from nexus.plugins.guard import Timed
from nexus.plugins.loading import BadPolicy, build, installed_names, is_importable, load_policy
from nexus.plugins.models import PluginSpec, Section
from nexus.plugins.policy_file import PolicyFile
from nexus.templates.documents import load
from nexus.templates.fields import Fault, faults_of

Number = Annotated[int, Field(ge=-(2**63), lt=2**63)]

_FETCHERS = (LocalHost, MetalFlow)
_STOCK: dict[str, Mapping[str, object]] = {"fetch": {}, "filter": FILTERS, "score": SCORERS}


@dataclass(frozen=True, eq=False)
class Chain(Policy):
    """A policy whose filters are pipego's fallback chain, in order.

    The dispatcher's `--placement` cannot be one.
    """


class _Entry(PluginSpec):
    path: str = ""  # This is the path of a Go executable.
    priority: Number = 0
    weight: Number = 0


class _Stage(Section):
    enabled: list[_Entry] = []
    disabled: list[_Entry] = []


class _Spec(Section):
    fetch: _Stage = _Stage()
    filter: _Stage = _Stage()
    score: _Stage = _Stage()
    logger: dict[str, Any] = {}


class _Config(Section):
    api_version: str = "v1"
    kind: Literal["scheduler"] = "scheduler"
    metadata: dict[str, Any] = {}
    spec: _Spec


class ConfigFile(PolicyFile):
    FLAG = "--config-file"
    RETRY_SECONDS = 30  # Each try may load a model.

    def _load(self, content: bytes) -> Policy:
        document = load(content)
        if document is None:
            raise BadPolicy(("", "is empty"))
        is_pipegos = isinstance(document, dict) and document.keys() & {"apiVersion", "kind", "spec"}
        return load_chain(document) if is_pipegos else load_policy(document, Timed)


def load_chain(document: object) -> Chain:
    try:
        spec = _Config.model_validate(document).spec
    except ValidationError as error:
        raise BadPolicy(*faults_of(error, "")) from None
    faults: list[Fault] = []

    def enable(method: str, stage: _Stage) -> tuple[Enabled[Any], ...]:
        names = Counter(each.name for each in (*stage.enabled, *stage.disabled))
        faults.extend((f"spec.{method}", f"{name} is there twice") for name in names if names[name] > 1)
        enabled = []
        for index, each in enumerate(stage.enabled):
            try:
                # A filter that fails must pass no node, or it would end the chain.
                plugin = Enabled(each.name, _plugin(method, each), each.weight, is_ignorable=False)
                enabled.append((each.priority, index, plugin))
            except BadPolicy as bad:
                faults.extend((f"spec.{method}.enabled[{index}].{field}", why) for field, why in bad.faults)
        return tuple(plugin for *_, plugin in sorted(enabled))

    chain = Chain(enable("filter", spec.filter), enable("score", spec.score), enable("fetch", spec.fetch))
    if faults:
        raise BadPolicy(*faults)
    return chain


def _plugin(method: str, entry: _Entry) -> object:
    stock = _STOCK[method]
    if entry.name in stock:
        if entry.args:
            raise BadPolicy(("args", f"{entry.name} takes none"))
        return stock[entry.name]
    if not is_importable(entry.name):
        fetchers = [each.__name__ for each in _FETCHERS]
        others = [name for name in installed_names() if name not in fetchers] if method == "score" else []
        known = [*(stock or fetchers), *others]
        hint = f"{suggest(entry.name, known)} Give MODULE:CLASS, or one of {', '.join(known)}"
        raise BadPolicy(("name", f"there is no plugin '{entry.name}'.{hint}"))
    plugin = build(entry, method)
    # Fetchers have their own timeouts, and must not be skipped for being slow.
    if isinstance(plugin, _FETCHERS):
        return plugin
    is_percent = method == "score" and getattr(plugin, "scale", "percent") == "percent"
    return Timed(entry.name, InRange(plugin) if is_percent else plugin, entry.timeout_seconds)
