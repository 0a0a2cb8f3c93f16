"""Writes TensorBoard's event files, and reads them back after a restore."""
