"""Python runs this at the start of each process that a test starts, Ray's workers included.

Importing PyTorch, Tune and RLlib creates about a million objects that all stay alive. At its
default threshold the garbage collector walks them again and again, and finds nothing to free.
"""

import gc

gc.set_threshold(200_000, 50, 100)
