"""Lays out replays side by side, as rows of text for a terminal or a page."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nexus.placement.amounts import GPU
from nexus.runs.text.result_cells import as_text
from nexus.simulator.measures import Measures
from nexus.simulator.replay import Outcome
from nexus.simulator.workload import Arrival

MAX_PRIORITIES = 5
_PERCENTILES = {
    "p50": "median",
    "p90": "90th percentile",
    "p99": "99th percentile",
    "max": "longest",
    "mean": "mean",
}


def span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{3 if seconds < 1 else 1}f} s" if seconds else "0 s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def resource_title(name: str) -> str:
    return {"cpu": "CPU", GPU: "GPU"}.get(name, name)


def rows_of(by_policy: Mapping[str, Measures]) -> list[tuple[str, ...]]:
    """Return the table's rows, with the heading first."""
    columns = [dict(_cells(each)) for each in by_policy.values()]
    titles = dict.fromkeys(title for column in columns for title in column)
    return [("", *by_policy), *((title, *(column.get(title, "-") for column in columns)) for title in titles)]


def _cells(measures: Measures) -> Iterator[tuple[str, str]]:
    yield "Runs started", f"{measures.wait.runs if measures.wait else 0:,}"
    yield "Never started", f"{sum(measures.never_started.values()):,}"
    for field, title in _PERCENTILES.items() if measures.wait else ():
        yield f"Wait, {title}", span(getattr(measures.wait, field))
    for queue, wait in measures.wait_by_queue.items() if len(measures.wait_by_queue) > 1 else ():
        yield f"Wait in {queue}, 90th percentile", span(wait.p90)
    for priority, wait in list(measures.wait_by_priority.items())[:MAX_PRIORITIES]:
        if len(measures.wait_by_priority) > 1:
            yield f"Wait at priority {priority}, 95th percentile", span(wait.p95)
    if measures.preemptions:
        yield "Preemptions", f"{measures.preemptions:,}"
        yield "Work lost to preemption", f"{measures.work_lost:.2f}%"
    for name, percent in measures.utilisation.items():
        yield f"Utilisation of {resource_title(name)}", f"{percent:.1f}%"
        if contended := measures.utilisation_while_runs_wait.get(name):
            yield f"Utilisation of {resource_title(name)} while runs wait", f"{contended:.1f}%"
    yield "Fairness (1 is even)", "-" if measures.fairness is None else f"{measures.fairness:.3f}"
    yield "All done after", span(measures.makespan)
    if fidelity := measures.fidelity:
        yield "Real wait, mean", span(fidelity.real_wait.mean)
        yield "Error in wait, mean", span(fidelity.wait_error.mean)
        yield "Error in wait, largest", span(fidelity.wait_error.max)
        yield "Places off in order of starts, mean", f"{fidelity.mean_places_off:g}"
        yield "Places off in order of starts, most", f"{fidelity.most_places_off:,}"


def write_runs(path: Path, runs: Sequence[Arrival], outcomes: Mapping[str, Outcome]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(("policy", "name", "queue", "submitted", "wait", "shard", "node"))
        for policy, outcome in outcomes.items():
            for run, each in zip(runs, outcome.placings, strict=True):
                start = (
                    (round(each.started_at - run.at, 3), as_text(each.shard), each.node) if each else [""] * 3
                )
                table.writerow(
                    (*map(as_text, (policy, run.name, run.demand.queue)), round(run.at, 3), *start)
                )
