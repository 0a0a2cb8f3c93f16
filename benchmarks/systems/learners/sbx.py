"""SBX's PPO, which is that of Stable-Baselines3 in JAX."""

import jax
from sbx import PPO

from .sb3 import train

if __name__ == "__main__":
    train(PPO, jax.nn)
