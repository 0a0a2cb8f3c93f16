"""Checks on whether the run learns."""

import math

from rl_metrics_plugin.common.nested import mapping_at

from ..base import CannotEvaluateError, HealthCheck, ResultView
from .base import ThresholdCheck, known


class NanOrInf(HealthCheck):
    """A loss or the return is NaN or infinite."""

    advice = "Run rl-metrics explain on the trial. If it has no dump, train again with DebugHooks."

    def evaluate(self, result: ResultView) -> str | None:
        values = {"The return": result.get("rl/sampling/return_mean")}
        for policy in (learner := result.get("rl/learner", {})):
            metrics = mapping_at(learner, policy)
            values |= {f"{policy}'s {name}": metrics[name] for name in metrics if "loss" in name}
        return next((f"{k} is {v}" for k, v in values.items() if not math.isfinite(v or 0)), None)


class EntropyCollapsed(ThresholdCheck):
    """Entropy is below the threshold, in nats, while the return is poor."""

    advice = "Raise entropy_coeff, lower lr, or scale the rewards down."
    threshold, span, patience, per_policy = 0.05, (-math.inf, math.inf), 3, True
    first = math.nan

    def evaluate(self, result: ResultView) -> str | None:
        entropy, run = known(result["rl/learner/<policy>/entropy"]), result._history
        self.first = self.first if math.isfinite(self.first) else entropy
        # A Gaussian's entropy may be below 0 from the start. Then it has to fall by a nat.
        limit = self.threshold if entropy >= 0 else min(self.threshold, self.first - 1)
        seen = f"Entropy is {entropy:.3g} nats, and the return {run.mean_return:.4g}"
        return f"{seen} against {run.baseline}" if entropy < limit and run.is_return_poor else None


class CriticNotLearning(ThresholdCheck):
    """Explained variance has never reached the threshold, and the run has never been good."""

    advice = "Raise vf_loss_coeff, or scale the rewards down. In RLlib's PPO, raise vf_clip_param."
    threshold, span, patience, per_policy = 0.05, (-math.inf, 1), 30, True
    best = -math.inf

    def evaluate(self, result: ResultView) -> str | None:
        now, run = known(result["rl/learner/<policy>/explained_variance"]), result._history
        self.best = max(self.best, now)
        seen = f"Explained variance is {now:.2g}, and has never been above {self.best:.2g}"
        return seen if self.best < self.threshold and run.baseline and not run.was_good else None


class ReturnFell(ThresholdCheck):
    """A run that was good has lost this share of its best gain over the baseline."""

    advice = "Restore a checkpoint from near the best, and go on with a lower lr."
    threshold, span, patience = 0.75, (0, 1), 10

    def evaluate(self, result: ResultView) -> str | None:
        if (run := result._history).baseline is None:
            raise CannotEvaluateError
        now, best = known(run.mean_return), run.best_return
        has_fallen = best - now > self.threshold * (best - run.baseline.mean)
        seen = f"The return has fallen from {best:.4g} to {now:.4g}, against {run.baseline}"
        return seen if run.was_good and has_fallen else None


class NoBetterThanRandom(ThresholdCheck):
    """After this many steps the return is poor, and has never been good."""

    advice = "Check that the reward depends on the actions and the observations, then sweep lr."
    threshold = 2_000_000

    def evaluate(self, result: ResultView) -> str | None:
        run = result._history
        seen = f"After {run.step:,} steps the return is {run.mean_return:.4g}"
        is_stuck = run.step >= self.threshold and run.is_return_poor and not run.was_good
        return f"{seen}, against {run.baseline}" if is_stuck else None
