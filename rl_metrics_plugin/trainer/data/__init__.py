"""Fragments of experience, and their way from the samplers to a tower's device."""
