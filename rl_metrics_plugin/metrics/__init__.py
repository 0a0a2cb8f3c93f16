"""The metrics that this package reports, and how they are read from any trainer's result."""
