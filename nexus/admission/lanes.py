"""Waiting runs are grouped into lanes, so that a round reads the head of each and never the backlog."""

from functools import lru_cache
from typing import Self

import msgspec

from nexus.placement import Demand
from nexus.templates.configuration import Configuration


class Lane(msgspec.Struct, frozen=True, array_like=True):
    """Waiting runs that share a queue, a rough size, a depth, and the shards and Secrets that they need."""

    queue: str
    shape: str
    depth: int  # How many ancestors each run has, as parents or submitters.
    shards: tuple[str, ...]  # Empty means any.
    needs: str = ""  # The id of the set of Secrets and ConfigMaps that their shard must have.

    @classmethod
    def of(cls, queue: str, configuration: Configuration, depth: int) -> Self:
        return cls(queue, configuration.shape, depth, configuration.shards, configuration.needs_id)

    @property
    def key(self) -> str:
        return lane_key(self.queue, self.shape, self.depth, self.shards, self.needs)


@lru_cache(maxsize=4096)
def lane_key(queue: str, shape: str, depth: int, shards: tuple[str, ...], needs: str = "") -> str:
    """The lane as it is stored. An empty `needs` is left out, so that older stored keys stay equal."""
    return msgspec.json.encode([queue, shape, depth, shards, *([needs] if needs else [])]).decode()


@lru_cache(maxsize=4096)
def parse_lane(key: str) -> Lane:
    return msgspec.json.decode(key, type=Lane)


class Waiting(msgspec.Struct, frozen=True):
    seq: int
    priority: int
    since: float = 0
    demand: Demand = msgspec.field(default_factory=Demand)
    configuration_id: str = ""
