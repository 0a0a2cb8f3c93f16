"""How often a silent bug is named: `python -m benchmarks.silent_bugs [SET...]`."""

import importlib
import sys

import torch

from .labels import NAMED_BY
from .outcome import run


def score(part: str) -> None:
    cases = importlib.import_module(f"{__package__}.{part}").CASES
    named = 0
    false_alarms = 0
    for case in cases:
        warnings = [told for told in run(case) if told.severity != "info"]
        if case.cause:
            is_named = any(told.check in NAMED_BY[case.name].split() for told in warnings)
            named += is_named
            outcome = "named" if is_named else "MISSED"
        else:
            false_alarms += bool(warnings)
            outcome = "FALSE ALARM" if warnings else "quiet"
        said = ", ".join(f"{told.check} at step {told.step:,}" for told in warnings)
        print(f"{case.name}: {outcome}. {said}", flush=True)
    bugs = sum(bool(case.cause) for case in cases)
    print(f"{part}: {named} of {bugs} bugs are named.")
    print(f"{part}: {false_alarms} of {len(cases) - bugs} right cases get a warning.\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or ("development", "held_out", "held_out_2"):
        score(name)
