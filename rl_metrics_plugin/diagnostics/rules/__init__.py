"""Rules: conditions on an update, with actions such as a dump or a skip."""
