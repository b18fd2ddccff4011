"""Why a run got its shard, as it is shown to people."""

from typing import Annotated

from msgspec import Meta, Struct


class Refusal(Struct):
    reason: str
    nodes: Annotated[
        int | None, Meta(description="How many nodes were refused. Null if the whole shard was.")
    ]


class FilterVerdict(Struct):
    name: str
    refusals: Annotated[
        list[Refusal], Meta(description="What the filter refused. Empty if it passed all that it was shown.")
    ]
    skipped: Annotated[
        bool, Meta(description="Whether the plugin was skipped, because it failed or was too slow.")
    ]


class Score(Struct):
    name: str
    score: Annotated[int, Meta(description="The score of the best node, from 0 to 100.")]
    weight: int
    skipped: bool


class ShardVerdict(Struct, rename="camel"):
    name: str
    chosen: bool
    fits: bool
    nodes: Annotated[int, Meta(description="How many nodes were examined.")]
    best_node: Annotated[
        str | None, Meta(description="The best node. The cluster's own scheduler may choose another.")
    ]
    filters: list[FilterVerdict]
    scores: list[Score]
    total: int | None


class NodeVerdict(Struct, frozen=True):
    name: str
    rejection: tuple[str, str] | None  # This is the first filter that refused the node, and why.
    scores: tuple[int, ...] = ()
    total: int = 0
