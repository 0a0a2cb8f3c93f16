"""Reads what a run has left behind: `explain`, `replay`, `convert`, `report` and `compare`."""
