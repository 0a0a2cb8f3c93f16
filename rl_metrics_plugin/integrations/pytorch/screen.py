"""Lets a library's ordinary updates pass on the numbers that it has computed anyway.

The test runs as the gradients are about to be clipped. So an update that fails it can still be
measured in full, and dumped with its gradients as they were.
"""

from rl_metrics_plugin.integrations.pytorch.clipping import NormClip
from rl_metrics_plugin.integrations.pytorch.loop import Loop
from rl_metrics_plugin.updates.screen import MeasureWeights, Screen
from rl_metrics_plugin.updates.update import UpdateSummary

_EPSILON = 1e-6  # PyTorch adds this to the norm that it divides by.


def passes_at_clip(
    screen: Screen, loop: Loop, step: int, clip: NormClip, weights: MeasureWeights
) -> bool:
    """Screen the running update of a loop that has `loss_of_update`."""
    batch = loop.batch.whole
    known = loop.loss_of_update() if batch and loop.loss_of_update else None
    if batch is None or known is None:
        return False
    loss, terms = known
    norm = clip.total_norm.item()
    clipped_norm = norm * min(clip.max_norm / (norm + _EPSILON), 1.0)
    numbers = {name: term.item() for name, term in terms.items()}
    summary = UpdateSummary(step, loss.item(), norm, numbers, clipped_norm)
    return screen.lets_pass(summary, batch, weights)
