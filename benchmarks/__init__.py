"""Run from the repository's root, as `python -m benchmarks.<name>`."""

from examples.local_only import keep_ray_local

keep_ray_local()
