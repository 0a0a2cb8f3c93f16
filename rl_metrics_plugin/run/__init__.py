"""The monitor of a run, which every integration feeds with results. It imports no Ray."""
