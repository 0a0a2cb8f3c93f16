"""Writes results to TensorBoard's event files and to `progress.csv`, without Ray."""
