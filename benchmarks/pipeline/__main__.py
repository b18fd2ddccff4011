"""Measures each stage of a run's life beside its baseline, with authentication and metrics on."""

from benchmarks.pipeline import accepts, launches, lifetime, prefect
from benchmarks.pipeline.figures import measure

if __name__ == "__main__":
    measure(
        __doc__,
        {
            "accepts": accepts.accepts,
            "idle": accepts.idle,
            "launches": launches.from_backlog,
            "latency": launches.when_idle,
            "wake-up": launches.wake_up,
            "life": lifetime.whole_life,
            "prefect": prefect.beside_prefect,
            "local": lifetime.locally,
        },
    )
