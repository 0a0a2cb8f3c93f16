"""Watches Stable-Baselines3's models, and those of sb3-contrib."""
