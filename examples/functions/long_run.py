"""A long run that saves a checkpoint after each step. If it is evicted, its next attempt goes on from there.

nexus run long_run.py:count_primes -p steps=600 --wait
"""

import json
import time
from math import isqrt

from nexus.client import current_run

STEP = 1000


def count_primes(steps: int) -> dict[str, int]:
    run = current_run()
    first, primes = json.loads(run.load_checkpoint() or "[0, 0]")
    for step in range(first, steps):
        numbers = range(max(2, step * STEP), (step + 1) * STEP)
        primes += sum(all(number % factor for factor in range(2, isqrt(number) + 1)) for number in numbers)
        time.sleep(0.1)  # This stands for more work.
        run.save_checkpoint(json.dumps([step + 1, primes]).encode())
        run.report(progress=(step + 1) / steps, primes=primes)
    return {"primes": primes, "resumed_at": first}
