"""Watches RLlib's algorithms. Only this package uses RLlib's private parts."""
