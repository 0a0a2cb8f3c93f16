"""RLlib's old API stack: rollout workers and policies."""
