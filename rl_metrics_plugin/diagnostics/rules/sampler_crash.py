"""Explains a sampler's crash from its last observations and its weights.

A NaN observation makes RLlib's policies raise as they act, so no learner ever sees it.
"""

import math
import time

from torch import nn

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.secrets import masked_text
from rl_metrics_plugin.dumps.columns import Columns
from rl_metrics_plugin.dumps.format import Dump
from rl_metrics_plugin.dumps.root_cause import describe, root_causes

from ..messages import LearnerSetup
from .runner import keep_dump

TRAINER = "sampler"


def report_crash(
    setup: LearnerSetup,
    error: Exception,
    policy: str,
    sampler: int,
    step: int,
    model: nn.Module,
    observations: Columns,
    number: int = 0,
) -> None:
    """Warn and dump, if the last observations or the weights explain why a sampler raised.

    `number` is that of the coming update, if it is known. It puts the dump after earlier ones.
    """
    dump = Dump(
        trainer=TRAINER,
        written_at=time.time(),
        step=step,
        number=number,
        policy=policy,
        tower=sampler,
        loss=math.nan,
        error=masked_text(f"{type(error).__name__}: {error}")[:500],
        batch={"obs": observations},
        weights=dict(model.state_dict()),
    )
    origin = next(root_causes(dump))[1]
    if origin.kind in ("input", "weights"):
        faults, text = Faults(setup.run_name), describe(dump, origin)
        with faults.guard("A sampler has crashed, and leaves no dump"):
            text += "\n" + keep_dump(setup, dump) if setup.may("dump") else ""
        faults.tell(text)
