"""A parent: runs the route optimiser with several seeds, as child runs, and returns the shortest plan."""

import os
from typing import Any

from run_io import call, run

MAX_TRIES = 200


def best_routes(parameters: dict[str, Any]) -> dict[str, Any]:
    tries = parameters.pop("tries", 6)
    if type(tries) is not int or not 1 <= tries <= MAX_TRIES:
        raise ValueError(f"tries must be a whole number from 1 to {MAX_TRIES}.")
    children = [submit_child(parameters | {"seed": seed}) for seed in range(tries)]
    plans = [await_plan(child) for child in children]
    best = min(plans, key=lambda plan: plan["total_km"])
    return {"km_by_seed": {plan["seed"]: plan["total_km"] for plan in plans}, **best}


def submit_child(parameters: dict[str, Any]) -> str:
    me = os.environ["NEXUS_RUN_ID"]
    request = {"algorithm": "route-optimiser", "parameters": parameters, "parent": me}
    # If this process is retried, the key gives it the children that it already has.
    return str(ask("POST", "", request, {"Idempotency-Key": f"{me}/{parameters['seed']}"})["id"])


def await_plan(child_id: str) -> Any:
    while not (child := ask("GET", f"/{child_id}?wait=60"))["finished"]:
        pass
    if child["error"]:
        raise ValueError(f"Child {child_id} ended {child['stage']}: {child['error']['details']}")
    return ask("GET", f"/{child_id}/result")


def ask(method: str, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Any:
    headers = {"Authorization": f"Bearer {os.environ['NEXUS_TOKEN']}", **(headers or {})}
    return call(method, f"{os.environ['NEXUS_URL']}/api/v1/runs{path}", body, headers)


if __name__ == "__main__":
    run(best_routes)
