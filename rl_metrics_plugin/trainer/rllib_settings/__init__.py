"""Reads a config that was written for any release of RLlib."""
