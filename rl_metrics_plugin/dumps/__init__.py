"""Dumps: files that hold one update, from which a NaN can be explained and replayed."""
