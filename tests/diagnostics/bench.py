"""An update monitor on a training loop of a few lines, whose gradients are chosen by the test."""

import math

import torch
from pyarrow.fs import LocalFileSystem
from torch import nn

from rl_metrics_plugin import DEFAULT_RULES
from rl_metrics_plugin.common.nested import unflatten
from rl_metrics_plugin.diagnostics.gradients.collector import GradientStatsCollector
from rl_metrics_plugin.diagnostics.hooks import ReplayContext, Shard
from rl_metrics_plugin.diagnostics.messages import LearnerSetup
from rl_metrics_plugin.diagnostics.rules.rule import RuleLimits
from rl_metrics_plugin.diagnostics.update_monitor import UpdateMonitor


class Bench:
    """The loss is the sum of weights times slopes, so the gradients are the slopes."""

    def __init__(
        self, folder, rules=DEFAULT_RULES, *, clip=None, interval=10, diagnostics=(), **limits
    ):
        self.model = nn.ParameterDict({"a": torch.tensor([1.0, 0.0]), "b": torch.tensor([0.0])})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        self.clip = clip or (lambda parameters: None)
        storage = folder if isinstance(folder, tuple) else (LocalFileSystem(), str(folder))
        diagnostics = GradientStatsCollector(interval), *diagnostics
        setup = LearnerSetup("", storage, diagnostics, tuple(rules), RuleLimits(**limits))
        self.monitor = UpdateMonitor(setup, debugger=None)

    def update(self, a=(3.0, 4.0), b=(0.0,), *, batch=None, terms=None, loss=None, tower=0):
        monitor, weights = self.monitor, dict(self.model.named_parameters())
        monitor.step += 10
        with monitor.around_backward(lambda: [self.model], list):
            self.optimizer.zero_grad()
            total = weights["a"] @ torch.tensor(a) + weights["b"] @ torch.tensor(b)
            total.backward()
        gradients = {name: each.grad for name, each in weights.items()}
        shard = Shard(
            policy="p",
            tower=tower,
            model=self.model,
            batch=batch or {"rewards": torch.ones(3)},
            loss=total if loss is None else loss,
            terms=terms or {},
            weights=weights,
            gradients=gradients,
            replay_context=lambda: ReplayContext("bench", {"sgd": self.optimizer.state_dict()}, {}),
        )
        allowed = monitor.after_backward(lambda: [shard])
        self.clip(list(weights.values()))
        monitor.before_optimizer_step(lambda: {"p": gradients})
        if allowed:
            self.optimizer.step()
        monitor.after_optimizer_step()
        return allowed

    def poison(self, **arguments):
        return self.update(batch={"rewards": torch.tensor([1, math.nan])}, **arguments)

    def gradients(self):
        return self.metrics()["gradients"]["p"]

    def metrics(self):
        """End an iteration, and return its metrics as they would be nested under `rl`."""
        metrics = self.monitor.report().metrics
        return unflatten({"/".join(path): value for path, (_, (value,)) in metrics.items()})
