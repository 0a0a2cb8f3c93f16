"""Environments and training loops with bugs that raise nothing and leave all numbers finite.

Each bug comes from a public report, and is staged here in new code. Right cases stand beside them,
to count false alarms. The 42 bugs were shuffled with `random.Random(0)`, and the first 14 went to
`held_out`. Write checks against `development`. Do not read `held_out`: it is only for the score.
"""
