"""A probe on a training loop of a few lines, whose gradients are chosen by the test."""

import math

import torch
from pyarrow.fs import LocalFileSystem
from rl_metrics_plugin.diagnostics.options import GradientOptions, Options, RuleLimits
from rl_metrics_plugin.diagnostics.setup import LearnerSetup
from torch import nn

from rl_metrics_plugin import DEFAULT_RULES
from rl_metrics_plugin.diagnostics.hooks import ReplayContext, Shard
from rl_metrics_plugin.diagnostics.update_monitor import UpdateMonitor
from rl_metrics_plugin.dumps.store import DumpStore


class Bench:
    """The loss is the sum of weights times slopes, so the gradients are the slopes."""

    def __init__(self, folder, rules=DEFAULT_RULES, *, clip=None, interval=10, **limits):
        self.model = nn.ParameterDict({"a": torch.tensor([1.0, 0.0]), "b": torch.tensor([0.0])})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        self.clip = clip or (lambda parameters: None)
        options = Options(GradientOptions(interval), tuple(rules), RuleLimits(**limits))
        if not isinstance(folder, DumpStore):
            folder = DumpStore(LocalFileSystem(), f"{folder}/dumps")
        self.probe = UpdateMonitor(LearnerSetup("", options, folder), debugger=None)

    def update(self, a=(3.0, 4.0), b=(0.0,), *, batch=None, terms=None, loss=None, tower=0):
        probe, weights = self.probe, dict(self.model.named_parameters())
        probe.step += 10
        with probe.around_backward(lambda: [self.model], list):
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
        allowed = probe.after_backward(lambda: [shard])
        self.clip(list(weights.values()))
        probe.before_optimizer_step(lambda: {"p": gradients})
        if allowed:
            self.optimizer.step()
        probe.after_optimizer_step()
        return allowed

    def poison(self, **arguments):
        return self.update(batch={"rewards": torch.tensor([1, math.nan])}, **arguments)

    def gradients(self):
        return self.probe.report().gradients["p"]
