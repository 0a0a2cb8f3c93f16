"""Stable-Baselines3, watched through a callback and its optimizers."""
