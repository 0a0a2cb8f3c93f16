"""The cases that are kept for the score. Do not read them while you write checks."""

from benchmarks.silent_bugs.case import Case

from . import environments, loop_1, loop_2, loop_3, loop_4

# The files are numbered so that a listing gives nothing away.
CASES: list[Case] = [
    *environments.CASES,
    *loop_1.CASES,
    *loop_2.CASES,
    *loop_3.CASES,
    *loop_4.CASES,
]
