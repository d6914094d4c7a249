"""What the demo and the benchmarks run, and how they time it."""
