"""The names of event files. Finding the files needs none of the libraries that read them."""

import re

EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)")
BASELINE = "baseline"  # Ends the name of the random policy's file, which is of no trial.
