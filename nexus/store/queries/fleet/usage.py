"""What attempts have held. Ended attempts are added to sums, and the others are counted on reading."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import sqlalchemy as sa

from nexus.access.rights import Caller
from nexus.placement.amounts import CPU, MEMORY, MORE_PODS, RECLAIMED_RESOURCES
from nexus.runs.accounting.usage import GROUPS, Span, decode_spans, periods_held
from nexus.store.database import Transaction
from nexus.store.schema import IS_UNMETERED, attempts, runs, usage

# A Job that we were to stop counts for this long at most, since its shard may never confirm the stop.
STOP_SECONDS = 60
RESOURCES = ("pods", "cpu", "memory", "gpu")

Sums = dict[tuple[Any, ...], list[float]]  # Each value has the seconds of each of `RESOURCES`.

_OF_ATTEMPT = {
    "queue": attempts.c.queue,
    "submitter": sa.func.coalesce(runs.c.submitted_by, ""),
    "algorithm": runs.c.algorithm,
    "shard": attempts.c.shard,
}
_FACTS = attempts.c["requests", "spans", "assigned_at", "started_at", "ended_at", "propagation", "kept_until"]
UNMETERED = (
    sa.select(*(column.label(name) for name, column in _OF_ATTEMPT.items()), *_FACTS)
    .join_from(attempts, runs)
    .where(sa.text(IS_UNMETERED))
)


def periods_of(row: Any, now: float) -> Iterator[tuple[float, float]]:
    """`row` is one of `UNMETERED`. An attempt of release 0.1 has no spans, only its start and its end."""
    spans = decode_spans(row.spans) or ([Span("", row.started_at)] if row.started_at else [])
    until = row.ended_at or now
    if row.propagation and row.kept_until:
        until = min(until, row.kept_until + STOP_SECONDS)
    # Kubernetes rounds its times down to seconds, so an exact bound would shorten short pods.
    return periods_held(spans, int(row.assigned_at or 0), until)


@lru_cache(maxsize=4096)
def amounts_held(requests: str | None) -> tuple[float, ...]:
    """Return the pods, and their cores, GiB and GPUs. Every tier's CPU and memory count alike."""
    cpu = memory = gpu = 0
    amounts = msgspec.json.decode(requests or "{}", type=dict[str, int])
    for name, amount in amounts.items():
        plain = RECLAIMED_RESOURCES.get(name, ("", name))[1]
        cpu, memory = cpu + amount * (plain == CPU), memory + amount * (plain == MEMORY)
        gpu += amount * (name.endswith("/gpu") or name.startswith(("nvidia.com/mig-", "gpu.intel.com/")))
    return 1 + amounts.get(MORE_PODS, 0), cpu / 1000, memory / 2**30, gpu


def add(sums: Sums, key: tuple[Any, ...], amounts: Sequence[float], seconds: float) -> None:
    so_far = sums.setdefault(key, [0.0] * len(RESOURCES))
    for index, amount in enumerate(amounts):
        so_far[index] += amount * seconds


def between(tx: Transaction, start: int, end: int, by: Sequence[str], reader: Caller) -> Sums:
    """Add up what the reader's runs held between two steps.

    One statement reads the sums and the attempts, or an attempt that is added meanwhile would be missed.
    """
    summed = (
        sa.select(*usage.c[GROUPS], *(sa.cast(sa.null(), each.type) for each in _FACTS))
        .add_columns(*(sa.func.sum(usage.c[name]) for name in RESOURCES))
        .where(usage.c.at >= start, usage.c.at < end)
        .group_by(*usage.c[GROUPS])
    )
    single = UNMETERED.add_columns(*(sa.cast(sa.null(), sa.Double).label(name) for name in RESOURCES))
    sums: Sums = {}
    for row in tx.execute(sa.union_all(single, summed)):
        if not any(grant.covers(row.algorithm, row.queue) for grant in reader.grants):
            continue
        key = tuple(getattr(row, name) for name in by)
        if row.pods is not None:
            add(sums, key, row[-len(RESOURCES) :], 1)
            continue
        for began, ended in periods_of(row, tx.now):
            if (seconds := min(ended, end) - max(began, start)) > 0:
                add(sums, key, amounts_held(row.requests), seconds)
    return sums
