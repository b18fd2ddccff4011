"""The answer of `/api/v1/runs/{run_id}/why`."""

from typing import Annotated

from msgspec import Meta, Struct

from nexus.admission.explanations import verdicts_of
from nexus.runs.records import Run
from nexus.runs.stages import Stage
from nexus.runs.text.placements import ShardVerdict
from nexus.service.reading.explain import Answer


class Why(Struct, rename="camel"):
    id: str
    stage: Stage
    answer: Annotated[str, Meta(description="The whole explanation, in plain words.")]
    queue: str
    position: Annotated[
        int | None, Meta(description="The waiting run's position in its queue, counted from 1.")
    ]
    likely_start_in_seconds: Annotated[
        int | None, Meta(description="The estimated wait, or null if there is no basis for one.")
    ]
    obstacles: Annotated[
        dict[str, str | None],
        Meta(description="What keeps the run off each shard. Null for a shard that has room."),
    ]
    placement: Annotated[
        list[ShardVerdict],
        Meta(description="The chosen shard and four runners-up, as they were when the run was placed."),
    ]
    other_shards: Annotated[
        dict[str, int], Meta(description="How many other shards were not chosen, by reason.")
    ]


def why_of(run: Run, answer: Answer) -> Why:
    placement, seconds = answer.placement, answer.seconds_to_start
    chosen = run.attempt.shard if run.attempt else None
    return Why(
        run.id,
        run.stage,
        answer.text,
        run.queue,
        answer.position,
        None if seconds is None else round(seconds),
        dict(answer.wait.shards) if answer.wait else {},
        verdicts_of(placement, chosen) if placement else [],
        dict(placement.other_shards) if placement else {},
    )
