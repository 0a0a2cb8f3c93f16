"""Importing this module registers MinAtar's games, which importing MinAtar itself does not."""

from minatar.gym import register_envs

register_envs()
