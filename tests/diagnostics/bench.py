"""A probe on a training loop of a few lines, whose gradients are chosen by the test."""

import math

import torch
from pyarrow.fs import LocalFileSystem
from torch import nn

from rl_metrics_plugin import DEFAULT_RULES
from rl_metrics_plugin.diagnostics.hooks import Evidence, Shard
from rl_metrics_plugin.diagnostics.options import GradientOptions, HookLimits, Options
from rl_metrics_plugin.diagnostics.setup import Setup
from rl_metrics_plugin.diagnostics.update_monitor import Probe
from rl_metrics_plugin.dumps.store import DumpFolder


class Bench:
    """The loss is the sum of weights times slopes, so the gradients are the slopes."""

    def __init__(self, folder, rules=DEFAULT_RULES, *, clip=None, interval=10, **limits):
        self.model = nn.ParameterDict({"a": torch.tensor([1.0, 0.0]), "b": torch.tensor([0.0])})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        self.clip = clip or (lambda parameters: None)
        options = Options(GradientOptions(interval), tuple(rules), HookLimits(**limits))
        if not isinstance(folder, DumpFolder):
            folder = DumpFolder(LocalFileSystem(), f"{folder}/dumps")
        self.probe = Probe(Setup("", options, folder), debugger=None)

    def update(self, a=(3.0, 4.0), b=(0.0,), *, batch=None, terms=None, loss=None, tower=0):
        probe, weights = self.probe, dict(self.model.named_parameters())
        probe.step += 10
        with probe.backward(lambda: [self.model], list):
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
            evidence=lambda: Evidence("bench", {"sgd": self.optimizer.state_dict()}, {}),
        )
        allowed = probe.allows(lambda: [shard])
        self.clip(list(weights.values()))
        probe.clipped(lambda: {"p": gradients})
        if allowed:
            self.optimizer.step()
        probe.stepped()
        return allowed

    def poison(self, **arguments):
        return self.update(batch={"rewards": torch.tensor([1, math.nan])}, **arguments)

    def gradients(self):
        return self.probe.report().gradients["p"]
