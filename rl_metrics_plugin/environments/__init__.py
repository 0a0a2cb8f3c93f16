"""Checks an environment by playing it."""
