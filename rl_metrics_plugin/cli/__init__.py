"""The `rl-metrics` command."""
