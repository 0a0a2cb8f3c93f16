"""The names of dump files. They say which update and which rules a dump is of."""

import re

FOLDER = "dumps"
CRASH = "crash"  # Stands for the rules in the name of a dump that an error has left.
# Its groups are the step, the update, the policy with its tower, the rules, and a copy's number.
DUMP_FILE = re.compile(r"step-(\d+)_update-(\d+)_(.*?_tower-\d+)_([\w+-]+)(\.\d+)?\.npz")
