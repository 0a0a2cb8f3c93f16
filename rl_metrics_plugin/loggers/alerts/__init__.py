"""Sends the events that a person should hear of to a function or to a URL."""
