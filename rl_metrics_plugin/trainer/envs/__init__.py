"""Gymnasium and PettingZoo environments behind one batched interface."""
