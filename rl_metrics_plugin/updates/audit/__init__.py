"""Checks the invariants of training on the first updates, and then rarely."""
