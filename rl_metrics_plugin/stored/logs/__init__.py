"""Gives the results in a trial's files, both as columns and one by one."""
