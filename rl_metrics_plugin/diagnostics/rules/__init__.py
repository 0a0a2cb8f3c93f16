"""Defines and runs rules: conditions on an update, with actions such as a dump or a skip."""
