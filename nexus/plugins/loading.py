"""Turns a placement document into a policy, or into what is wrong with each field."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from types import MappingProxyType
from typing import Any, get_args

from pydantic import ValidationError

from nexus import placement
from nexus.errors import suggest
from nexus.placement import Demand
from nexus.placement.defaults import DEFAULT_POLICY, REQUIRED_FILTERS
from nexus.placement.plugins import Enabled, Policy, Scale
from nexus.plugins.checks import Checked
from nexus.plugins.extender import Extender
from nexus.plugins.guard import Guarded
from nexus.plugins.models import ExtenderSpec, PlacementSpec, PluginSpec
from nexus.templates.fields import Fault, faults_of

ENTRY_POINTS = "nexus.placement"
MAX_EXTENDER_SECONDS = 10
NO_OFFERS: Mapping[str, Any] = MappingProxyType({})

Guard = Callable[[str, Any, float], Checked]  # A guard takes a name, a plugin and its timeout.


class BadPolicy(Exception):
    def __init__(self, *faults: Fault) -> None:
        self.faults = faults


def load_policy(document: object, guard: Guard = Guarded, offers: Mapping[str, Any] = NO_OFFERS) -> Policy:
    """Build the policy. Each of `offers` is passed to the constructors that have a parameter of its name."""
    try:
        spec = PlacementSpec.model_validate(document)
    except ValidationError as error:
        raise BadPolicy(*faults_of(error, "")) from None
    faults: list[Fault] = []

    def enable(section: str, method: str, specs: Sequence[PluginSpec]) -> list[Enabled[Any]]:
        enabled = []
        for index, each in enumerate(specs):
            try:
                plugin = _guarded(guard, each.name, build(each, method, offers), each.timeout_seconds)
            except BadPolicy as bad:
                faults.extend((f"{section}[{index}].{field}", reason) for field, reason in bad.faults)
                continue
            enabled.append(
                Enabled(each.name, plugin, getattr(each, "weight", 1), getattr(each, "ignorable", True))
            )
        return enabled

    fetchers = enable("fetchers", "fetch", spec.fetchers)
    filters = [*REQUIRED_FILTERS, *enable("filters", "filter", spec.filters)]
    chosen = [*DEFAULT_POLICY.scorers] if spec.scorers is None else enable("scorers", "score", spec.scorers)
    for index, each in enumerate(spec.extenders):
        extender = Extender(each)
        faults += [
            (f"extenders[{index}].{field}", reason) for field, reason in _extender_faults(each, extender)
        ]
        plugin = guard(each.url_prefix, extender, extender.timeout)
        enabled: Enabled[Any] = Enabled(each.url_prefix, plugin, each.weight, each.ignorable)
        filters += [enabled] * bool(each.filter_verb)
        chosen += [enabled] * bool(each.prioritize_verb)
    if faults:
        raise BadPolicy(*faults)
    return Policy(tuple(filters), tuple(chosen), tuple(fetchers), frozenset(spec.autoscaled))


def build(spec: PluginSpec, method: str, offers: Mapping[str, Any] = NO_OFFERS) -> Any:
    factory = _find(spec.name)
    try:
        taken = {name: offers[name] for name in offers if name in inspect.signature(factory).parameters}
        plugin = factory(**taken | spec.args)
    except ValidationError as error:
        raise BadPolicy(*faults_of(error, "args")) from None
    except (Exception, SystemExit) as error:
        raise BadPolicy(("args", f"{spec.name} raised {type(error).__name__}: {error}")) from None
    if not callable(getattr(plugin, method, None)):
        raise BadPolicy(("name", f"{spec.name} has no method `{method}`"))
    reads, fields = getattr(plugin, "reads", None), Demand.__struct_fields__
    if reads is not None and not (isinstance(reads, tuple | list) and all(name in fields for name in reads)):
        raise BadPolicy(("name", f"the `reads` of {spec.name} must be a tuple of: {', '.join(fields)}"))
    if getattr(plugin, "scale", "percent") not in get_args(Scale):
        raise BadPolicy(("name", f"the `scale` of {spec.name} must be one of: {', '.join(get_args(Scale))}"))
    return plugin


def is_importable(name: str) -> bool:
    """Return whether the name has the form of an import path, or is an entry point."""
    return bool({":", "."} & set(name)) or name in installed_names()


def installed_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINTS).names)


def _guarded(guard: Guard, name: str, plugin: Any, timeout: float) -> Any:
    # A guard costs more than our own scorers do.
    is_ours = type(plugin).__module__.startswith(f"{placement.__name__}.")
    return plugin if is_ours else guard(name, plugin, timeout)


def _find(name: str) -> Any:
    installed = entry_points(group=ENTRY_POINTS)
    if name in (each.name for each in REQUIRED_FILTERS):
        raise BadPolicy(("name", f"{name} is a filter that always applies, and is not listed"))
    if not is_importable(name):
        known = installed_names()
        hint = f"{suggest(name, known)} Give MODULE:CLASS, or one of {', '.join(known)}"
        raise BadPolicy(("name", f"there is no plugin '{name}'.{hint}"))
    try:
        return installed[name].load() if name in installed.names else pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise BadPolicy(("name", f"cannot import {name}: {type(error).__name__}: {error}")) from None


def _extender_faults(spec: ExtenderSpec, extender: Extender) -> list[Fault]:
    faults = []
    if not (spec.filter_verb or spec.prioritize_verb):
        faults.append(("filterVerb", "give this or prioritizeVerb, or both"))
    if not 0 < extender.timeout <= MAX_EXTENDER_SECONDS:
        faults.append(("httpTimeout", f"must be above 0 and at most {MAX_EXTENDER_SECONDS}s"))
    return faults
