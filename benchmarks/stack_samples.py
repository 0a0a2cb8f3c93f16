"""Tells what share of a running process's time is spent watching, from samples of its stacks.

py-spy samples from outside, so the process runs as it would unmeasured. A sample is ours if the
innermost call that is either ours or the trainer's is ours. So PyTorch's work counts for whoever
has asked for it, and the trainer's work does not count when it runs inside a wrapper of ours.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SAMPLES_PER_S = 250

# Both sides call these, so they count for their caller.
_SHARED = re.compile(
    r"rl_metrics_plugin/(common/|environments/layers|metrics/(episodes|reduce|schema)"
    r"|updates/(tensors|forward_state))"
)
_OURS = re.compile(
    r"rl_metrics_plugin/(?!trainer/)|learning/(screening|description)\.py|\bterms \(.*epochs\.py"
)
_TRAINERS = re.compile(
    r"\brun \(.*integrations/patches\.py|stable_baselines3/|ray/rllib/|ray/tune/(tune|trainable/)"
    r"|trainer/(trainable|loop)\.py|\b_run_epoch \("
    # An unwatched learner also reads these numbers, and calls a watcher that does nothing.
    r"|\bon_host \(.*epochs\.py|^Watcher\."
)


class Samples(NamedTuple):
    total: int  # Of running threads. One that sleeps or waits gives none.
    ours: Counter[str]  # By our innermost call.


def our_call(stack: Sequence[str]) -> str | None:
    """`stack` lists frames such as `step (path/to/file.py:12)`, outermost first."""
    for frame in reversed(stack):
        if _TRAINERS.search(frame):
            return None
        if _OURS.search(frame) and not _SHARED.search(frame):
            return re.sub(r"\(.*rl_metrics_plugin/", "(", frame)
    return None


def sample(process_ids: Sequence[int], seconds: int) -> list[Samples]:
    """Sample several processes at the same time."""
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--format=raw", "--full-filenames"]
    spy += ["--function", "--nonblocking", f"--rate={SAMPLES_PER_S}", f"--duration={seconds}"]
    with tempfile.TemporaryDirectory() as folder:
        files = {pid: Path(folder, str(pid)) for pid in process_ids}
        spies = [
            subprocess.Popen([*spy, f"--pid={pid}", f"--output={file}"], stdout=subprocess.DEVNULL)
            for pid, file in files.items()
        ]
        if any([each.wait() for each in spies]):  # noqa: C419
            sys.exit("py-spy has failed. It needs the right to trace another process.")
        return [_counted(file.read_text(errors="replace")) for file in files.values()]


def _counted(folded_stacks: str) -> Samples:
    total = 0
    ours: Counter[str] = Counter()
    for line in folded_stacks.splitlines():
        stack, _, count = line.rpartition(" ")
        if not count.isdecimal():  # The process has changed this stack as it was being read.
            continue
        total += int(count)
        if call := our_call(stack.split(";")):
            ours[call] += int(count)
    return Samples(total, ours)
