"""Reads what a run has left behind: `explain`, `replay`, `convert` and `report`."""
