"""The cases that were set aside before any check was written."""

from benchmarks.silent_bugs.case import Case

from . import environments, loop_1, loop_2, loop_3, loop_4

CASES: list[Case] = [
    *environments.CASES,
    *loop_1.CASES,
    *loop_2.CASES,
    *loop_3.CASES,
    *loop_4.CASES,
]
