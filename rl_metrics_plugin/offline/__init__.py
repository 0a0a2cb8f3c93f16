"""Reads what a run has left behind: `explain` and `replay`."""
