"""Measures a baseline, an empty installation and a loaded one in turns, so a busy machine slows all three."""

import argparse
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from benchmarks.support.hosts import HOSTS, Host, Installation
from benchmarks.support.measuring import ratios, spread

Figure = Callable[[Host, int], None]  # The second argument is the number of turns.


@contextmanager
def empty_and_loaded(
    host: Host, manifests: Sequence[Any], *flags: object, **counts: int
) -> Iterator[list[Installation]]:
    with ExitStack() as stack:
        yield [
            stack.enter_context(host.install(manifests, *flags, is_loaded=is_loaded, **counts))
            for is_loaded in ([False, True] if host.stored else [False])
        ]


def compare(
    title: str,
    target: str,
    turns: int,
    baseline: Callable[[], float],
    ours: Callable[[Installation], tuple[float, int]],
    installations: Sequence[Installation],
    *,
    is_rate: bool = True,
) -> None:
    """Print our figure beside the baseline.

    `ours` returns the figure and the number of runs that it took. The first turn only warms up.
    """

    def metered(installation: Installation) -> tuple[float, float]:
        before = installation.cpu_seconds()
        figure, runs = ours(installation)
        return figure, (installation.cpu_seconds() - before) / runs * 1000

    _, *results = [(baseline(), [metered(each) for each in installations]) for _ in range(turns + 1)]
    theirs, digits = [each for each, _ in results], 0 if is_rate else 2
    (empty, cpu), *others = (
        zip(*each, strict=True) for each in zip(*(each for _, each in results), strict=True)
    )
    print(f"  {title}\n    baseline  {spread(theirs, digits + (statistics.median(theirs) < 20 and is_rate))}")
    print(f"    ours      {spread(empty, digits)}, {statistics.median(cpu):.2f} CPU-ms a run")
    print(f"    ratio     {ratios(empty, theirs)}; target: {target}")
    for loaded, its_cpu in others:
        speed = ratios(loaded, empty) if is_rate else ratios(empty, loaded)
        print(f"    loaded    {speed} of the speed, {statistics.median(its_cpu):.2f} CPU-ms a run")
    show_memory(*(each.peak_megabytes() for each in installations))


def show_memory(empty: Sequence[float], loaded: Sequence[float] = ()) -> None:
    print("    memory   ", *(f"{each:.0f}" for each in empty), "MB at each process's peak; target: under 200")
    if loaded:
        growth = (f"{after:.0f} ({after / before:.2f})" for before, after in zip(empty, loaded, strict=True))
        print("    loaded   ", *growth, flush=True)


def measure(description: str | None, figures: dict[str, Figure]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--figure", choices=figures, action="append")
    parser.add_argument("--host", choices=HOSTS, action="append")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument(
        "--stored", type=int, default=1_000_000, help="A tenth as many wait. 0 leaves it out."
    )
    arguments = parser.parse_args()
    for name in arguments.host or HOSTS:
        print(f"{name}: medians of {arguments.turns} turns, with the least and the most")
        if arguments.stored:
            print(f"  Loaded: {arguments.stored:,} runs stored; targets: 0.8 of the speed, 1.2 of the memory")
        with Host(name, arguments.stored) as host:
            for figure in arguments.figure or figures:
                figures[figure](host, arguments.turns)
