"""The counts of runs that are sampled every few seconds, to chart the queues' activity."""

from msgspec import Struct

STEP_SECONDS = 10
KEPT_SECONDS = 24 * 3600


class Point(Struct):
    waiting: int = 0
    running: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
