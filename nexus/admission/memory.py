"""Starting a run with the memory that earlier runs of its template turned out to need."""

from nexus.admission.queues import never_within_quota
from nexus.placement.amounts import Amounts
from nexus.templates import memory
from nexus.templates.configuration import Configuration


def with_recommended_memory(
    configuration: Configuration, enough: int | None, limits: Amounts
) -> tuple[Configuration, str] | None:
    """The enlarged configuration and a line for the run's history, or None if the run keeps its size."""
    size = (
        memory.capped(configuration.spec, enough)
        if enough and memory.takes_recommendations(configuration)
        else None
    )
    if not size or never_within_quota("", limits, larger := memory.resized(configuration, size)):
        return None
    before = memory.in_units(memory.limit_of(configuration.spec))
    why = "an earlier run of this version ran out with less"
    return larger, f"It starts with {memory.in_units(size)} of memory in place of {before}: {why}."
