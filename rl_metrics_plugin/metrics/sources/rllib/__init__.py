"""Normalizes RLlib's results, from Ray 1.x on, on both API stacks."""
