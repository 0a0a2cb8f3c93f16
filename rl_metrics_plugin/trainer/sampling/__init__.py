"""Runs policies in environments, to collect fragments or to evaluate them."""
