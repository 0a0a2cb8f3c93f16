"""Upgrades what earlier releases have stored, once, as it is loaded."""
