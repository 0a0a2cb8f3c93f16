"""Sample Factory's APPO."""

from ..sample_factory import train
from ..task import arguments

# Its gymnasium is older, and has the earlier version of each task.
OLDER_IDS = {"LunarLander-v3": "LunarLander-v2", "HalfCheetah-v5": "HalfCheetah-v4"}

if __name__ == "__main__":
    env, seed, settings = arguments()
    train(OLDER_IDS[env], seed, settings)
