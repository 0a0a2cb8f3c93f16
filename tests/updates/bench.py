"""An update watcher on a training loop of a few lines, whose gradients are chosen by the test."""

import math

import torch
from torch import nn

from rl_metrics_plugin import DEFAULT_RULES
from rl_metrics_plugin.common.nested import unflatten
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.updates.dumps.store import DumpStore
from rl_metrics_plugin.updates.gradients import GradientStatsCollector
from rl_metrics_plugin.updates.rules import RuleLimits
from rl_metrics_plugin.updates.update import ReplayContext, Update
from rl_metrics_plugin.updates.watcher import LearnerSetup, UpdateWatcher


class Bench:
    """The loss is the sum of weights times slopes, so the gradients are the slopes."""

    def __init__(
        self, folder, rules=DEFAULT_RULES, *, clip=None, interval=10, diagnostics=(), **limits
    ):
        self.model = nn.ParameterDict({"a": torch.tensor([1.0, 0.0]), "b": torch.tensor([0.0])})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        self.clip = clip or (lambda parameters: None)
        limits = RuleLimits(**limits)
        dumps = DumpStore(StoragePath.of(folder), limits.max_dumps, limits.max_dump_bytes)
        diagnostics = GradientStatsCollector(interval), *diagnostics
        setup = LearnerSetup("", dumps, diagnostics, tuple(rules), limits)
        self.watcher = UpdateWatcher(setup, debugger=None)

    def update(self, a=(3.0, 4.0), b=(0.0,), *, batch=None, terms=None, loss=None, tower=0):
        watcher, weights = self.watcher, dict(self.model.named_parameters())
        watcher.step += 10
        with watcher.around_backward(lambda: [self.model], list):
            self.optimizer.zero_grad()
            total = weights["a"] @ torch.tensor(a) + weights["b"] @ torch.tensor(b)
            total.backward()
        gradients = {name: each.grad for name, each in weights.items()}
        update = Update(
            policy="p",
            tower=tower,
            model=self.model,
            live_batch=batch or {"rewards": torch.ones(3)},
            live_loss=total if loss is None else loss,
            live_terms=terms or {},
            live_weights=weights,
            live_gradients=gradients,
            replay_context=lambda: ReplayContext("bench", {"sgd": self.optimizer.state_dict()}, {}),
        )
        allowed = watcher.after_backward(lambda: [update])
        self.clip(list(weights.values()))
        watcher.before_optimizer_step(lambda: {"p": gradients})
        if allowed:
            self.optimizer.step()
        watcher.after_optimizer_step()
        return allowed

    def poison(self, **arguments):
        return self.update(batch={"rewards": torch.tensor([1, math.nan])}, **arguments)

    def gradients(self):
        return self.metrics()["gradients"]["p"]

    def metrics(self):
        """End an iteration, and return its metrics as they would be nested under `rl`."""
        metrics = self.watcher.report().diagnostics.metrics
        return unflatten({"/".join(path): value for path, (_, (value,)) in metrics.items()})
