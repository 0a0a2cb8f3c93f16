"""Reads the results that Tune has stored, of any Ray release."""
