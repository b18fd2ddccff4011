"""Estimates π in many short runs, and sums their counts in one more, which starts after them all."""

import numpy

from nexus.client import Client, Env, current_run

TASKS = 20_000
POINTS = 5_000_000


def count_hits(seed: int) -> int:
    generator, hits = numpy.random.default_rng(seed), 0
    for _ in range(POINTS // 50_000):
        x, y = generator.random((2, 50_000))
        hits += int(numpy.count_nonzero(x * x + y * y < 1))
    return hits


def estimate() -> float:
    counts = current_run().inputs()
    return float(4 * sum(counts) / (len(counts) * POINTS))


if __name__ == "__main__":
    with Client.local() as nexus:
        env = Env(requirements=["numpy"])
        sweep = nexus.map(count_hits, ({"seed": seed} for seed in range(TASKS)), env=env)
        print(f"π is about {nexus.submit(estimate, after=sweep, env=env).result():.6f}")
