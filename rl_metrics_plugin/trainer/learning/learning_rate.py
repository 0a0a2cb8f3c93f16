"""Adapts a learning rate that the user has left unset, to how far each batch moves the policy."""

FIRST = 5e-4
_LOWEST, _FACTOR = 1e-5, 1.5
_TARGET_KL = 0.02  # In nats, for a batch with at least `_MANY_UPDATES`.
_MANY_UPDATES = 40

# On a solved task the KL stays low whatever the rate, and a high rate would unlearn it. So the
# highest rate falls as the run goes on, in a way that needs no budget of steps.
_HIGHEST, _HIGHEST_IN_THE_END, _STEPS_TO_HALF = 3e-3, 3e-4, 250_000

# In units of the deviation of the discounted return. Advantages below this are mostly noise.
_FAINT_ADVANTAGES, _LEAST_SHARE = 0.05, 0.1


def adapted_lr(lr: float, kl: float, updates: int, step: int) -> float:
    """Return the next rate, given the KL over a batch's `updates`, at sampled step `step`."""
    target = _TARGET_KL * min(updates / _MANY_UPDATES, 1) ** 0.5
    if kl > 2 * target:
        lr /= _FACTOR
    elif kl < target / 2:
        lr *= _FACTOR
    highest = max(_HIGHEST / (1 + step / _STEPS_TO_HALF), _HIGHEST_IN_THE_END)
    return min(max(lr, _LOWEST), highest)


def damped_lr(lr: float, advantage_deviation: float) -> float:
    """Return the rate for one epoch, which is lower when the advantages are faint.

    Standardizing blows them up to full size, and epochs on that noise make a good policy drift.
    """
    if not advantage_deviation < _FAINT_ADVANTAGES:  # NaN too.
        return lr
    return max(lr * max(advantage_deviation / _FAINT_ADVANTAGES, _LEAST_SHARE), _LOWEST)
