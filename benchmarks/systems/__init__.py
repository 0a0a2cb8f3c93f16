"""Each module trains one system, in a process of its own, and reports until it is ended."""
