"""Reads the files of stored results, of any library and any release."""
