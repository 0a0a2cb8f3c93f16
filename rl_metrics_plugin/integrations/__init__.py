"""The ways to feed a run's monitor: Tune's callbacks, RLlib's hook and `attach`."""
