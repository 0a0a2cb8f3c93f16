"""Ranks configs over their seeds. The unit is the run, never the episode."""
