"""Small tools that know nothing of RL, and that every other package uses."""
