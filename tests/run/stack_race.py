"""Samples a thread's stack while the garbage collector keeps letting that thread run."""

import gc
import sys
import threading
import time

from rl_metrics_plugin.run.stalls.sentinel import Sentinel


class Garbage:
    """Its finalizer lets other threads run, as that of a tensor does."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        if threading.current_thread() is threading.main_thread():
            time.sleep(0.0002)


def come_and_go(depth):
    if depth:
        come_and_go(depth - 1)
    else:
        time.sleep(0.00005)


def work():
    while True:
        for depth in range(30):
            come_and_go(depth)
            sorted(range(3), key=lambda number: come_and_go(number) or 0)


if __name__ == "__main__":
    threading.Thread(target=work, daemon=True).start()
    sentinel = Sentinel("the test", 1, lambda sighting: None)
    for number in range(int(sys.argv[1])):
        gc.set_threshold(number % 40 + 2)
        Garbage()
        assert sentinel._sample(number)
    assert gc.isenabled()
