"""Writes and reads dumps: files that hold one update, so a NaN can be explained and replayed."""
