"""RLlib's new API stack: env runners, RL modules and learners."""
