"""Environments and training loops with bugs that raise nothing and leave all numbers finite.

Each bug comes from a public report, and is staged here in new code. Right cases stand beside them,
to count false alarms. The first 42 bugs were shuffled with `random.Random(0)`, and 14 of them went
to `held_out`. `held_out_2` was gathered later. Both have been scored, and their misses looked into,
so another score on unseen bugs needs a new set.
"""
