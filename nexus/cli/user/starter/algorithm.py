"""Computes what a monthly saving grows to.

Replace `solve` with your own work, and the schema in template.yaml.
"""

import json
import os
import random
import sys
import time
import urllib.error
import urllib.request
from typing import Any

BAD_INPUT = 2  # The template lists this exit code as fatal, so it is not retried.
PATHS = 200
MAX_YEARS = 40


def solve(monthly: float, years: int, growth: float = 0.05, volatility: float = 0.15) -> dict[str, float]:
    if years > MAX_YEARS:
        raise ValueError(f"{years} years is beyond MAX_YEARS in algorithm.py.")
    print(f"Simulating {PATHS} paths over {years} years.", flush=True)
    chance, balances = random.Random(0), []
    for _ in range(PATHS):
        balance = 0.0
        for _ in range(years):
            balance = (balance + 12 * monthly) * max(0, 1 + chance.gauss(growth, volatility))
        balances.append(round(balance, 2))
    balances.sort()
    return {"low": balances[PATHS // 10], "median": balances[PATHS // 2], "high": balances[-PATHS // 10]}


def call(method: str, url: str, body: Any = None) -> Any:
    """Call the server, waiting out a restart.

    With Nexus installed, `nexus.client.current_run` does all this.
    """
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    give_up = time.monotonic() + 120
    while True:
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return json.load(response)
        except OSError as error:
            is_refusal = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if is_refusal or time.monotonic() > give_up:
                raise
            time.sleep(1)


if __name__ == "__main__":
    parameters = call("GET", os.environ["NEXUS_PAYLOAD_URL"])
    try:
        result = solve(**parameters)
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(BAD_INPUT)
    call("PUT", os.environ["NEXUS_RESULT_URL"], result)
