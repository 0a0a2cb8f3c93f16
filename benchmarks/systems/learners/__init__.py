"""The systems of `benchmarks.time_to_score`. Each takes a gymnasium id as its task."""
