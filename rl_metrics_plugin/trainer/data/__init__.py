"""Defines fragments of experience, and carries them from the samplers to the learner's devices."""
