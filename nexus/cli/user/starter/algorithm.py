"""Computes what a monthly saving grows to.

Replace `solve` with your own work, and the schema in template.yaml. Nexus calls the function with a run's
parameters, and stores what it returns.
"""

import random

PATHS = 200
MAX_YEARS = 40


def solve(monthly: float, years: int, growth: float = 0.05, volatility: float = 0.15) -> dict[str, float]:
    if years > MAX_YEARS:
        raise ValueError(f"{years} years is beyond MAX_YEARS in algorithm.py.")
    print(f"Simulating {PATHS} paths over {years} years.")
    chance, balances = random.Random(0), []
    for _ in range(PATHS):
        balance = 0.0
        for _ in range(years):
            balance = (balance + 12 * monthly) * max(0, 1 + chance.gauss(growth, volatility))
        balances.append(round(balance, 2))
    balances.sort()
    return {"low": balances[PATHS // 10], "median": balances[PATHS // 2], "high": balances[-PATHS // 10]}
