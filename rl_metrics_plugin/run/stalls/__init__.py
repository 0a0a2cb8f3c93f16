"""Notices that a run has stopped making progress, and says where each of its threads waits."""
