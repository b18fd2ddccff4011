"""What the benchmarks share: installations, load and meters."""
