"""A parent algorithm that runs the route optimiser with several seeds, and returns the shortest plan."""

import sys
from typing import Any

from nexus.client import Client, RunFailed, current_run

BAD_INPUT = 2


def best_routes(tries: int = 6, **parameters: Any) -> dict[str, Any]:
    with Client() as nexus:
        # These runs are this run's children. If this process is retried, it gets the children that it already
        # has.
        plans = nexus.map("route-optimiser", [parameters | {"seed": seed} for seed in range(tries)]).results()
    best = min(plans, key=lambda plan: plan["total_km"])
    return {"km_by_seed": {plan["seed"]: plan["total_km"] for plan in plans}, **best}


if __name__ == "__main__":
    run = current_run()
    try:
        run.set_result(best_routes(**run.parameters()))
    except RunFailed as failure:
        print(failure, file=sys.stderr)
        sys.exit(BAD_INPUT)
