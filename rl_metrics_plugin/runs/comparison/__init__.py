"""Compares configs over their seeds."""
