"""Holds one package for each library whose results can be normalized."""
