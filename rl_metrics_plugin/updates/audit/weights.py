"""Checks that each weight is trained as it should be, and that target networks are not."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_metrics_plugin.common.display import counted
from rl_metrics_plugin.common.locations import line_of_method
from rl_metrics_plugin.updates.audit.verdicts import Verdicts
from rl_metrics_plugin.updates.tensors import Tensors

_TARGET = re.compile(r"targ|tgt|(^|[._])(old|ema|slow)($|[._])", re.IGNORECASE)
# Copies that are meant to stay as they are. Random network distillation has a fixed "target".
_FIXED = re.compile(r"ref|anchor|prior|opponent|teacher|rnd|predictor", re.IGNORECASE)
_FIXED_UNLESS_Q = re.compile(r"frozen|fixed", re.IGNORECASE)  # Q-learning has "fixed targets".

# A head may be trained only in some phase of each iteration, so a verdict waits for several.
_FEWEST_UPDATES = 8
_FEWEST_ITERATIONS = 3
_ENOUGH_UPDATES = 256
# The longest usual periods of a target network, in environment steps.
_LONGEST_PERIOD = 11_000
_LONGEST_PERIOD_ON_PIXELS = 44_000
_UPDATES_IN_A_PERIOD = 100
_CHANGES_OF_A_TARGET = 2  # Its first update may cut it loose, as an assignment of the module does.


def has_waited(updates: int, iterations: int) -> bool:
    """Whether what has not happened in this time is taken never to happen."""
    is_enough = updates >= _FEWEST_UPDATES and iterations >= _FEWEST_ITERATIONS
    return is_enough or updates >= _ENOUGH_UPDATES


class _Remembered:
    """A tensor with a checksum, which shows whether it has changed since."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name = name
        self.tensor = tensor
        self._checksum = _checksum(tensor)

    @property
    def has_changed(self) -> bool:
        return _checksum(self.tensor) != self._checksum

    def anew(self) -> "_Remembered":
        return _Remembered(self.name, self.tensor)


def _checksum(tensor: Tensor) -> list[float]:
    values = tensor.detach().real
    return torch.stack([values.sum(), torch.linalg.vector_norm(values)]).tolist()


@dataclass
class _Target:
    name: str
    module: nn.Module
    online_name: str
    is_for_certain: bool  # If not, it is only a copy, which may be meant to stay as it is.
    # Its weights that have not changed since `since_step`, and their twins.
    pairs: list[tuple[_Remembered, _Remembered]]
    since_step: int
    changes: int = 0


class _Lacking(NamedTuple):
    weights: _Remembered
    is_zero: bool  # Whether it has had a gradient of 0, and not none at all.


class WeightAudit:
    """Follows one model from its first update on.

    `trained` is what all of its optimizers hold. With `only_users`, a layer counts only within a
    class of the user's, since a library's own models may have parts that a setting leaves unused.
    """

    def __init__(
        self,
        model: nn.Module,
        trained: Iterable[Tensor],
        verdicts: Verdicts,
        step: int,
        *,
        only_users: bool,
        is_q_learning: bool,
    ) -> None:
        self._is_q_learning = is_q_learning
        self._model = model
        self._verdicts = verdicts
        self._only_users = only_users
        self._trained = set(map(id, trained))
        self._names = {id(weights): name for name, weights in model.named_parameters()}
        self._first_step = step
        self._updates: Counter[str] = Counter()
        self._iterations: Counter[str] = Counter()
        self._lacking: dict[str, dict[str, _Lacking]] = {}  # By policy, until its verdict.
        self._layers: dict[str, int] = {}
        self._untrained: dict[int, _Remembered] = {}
        self._sightings: Counter[int] = Counter()
        self._is_settled = False
        self._targets = list(self._find_targets())

    @property
    def has_targets(self) -> bool:
        return any(target.is_for_certain for target in self._targets)

    def _find_targets(self) -> Iterator[_Target]:
        modules = dict(self._model.named_modules(remove_duplicate=False))
        layouts = {name: _layout(module) for name, module in modules.items()}
        outermost: list[str] = []
        for name, module in modules.items():
            if not layouts[name] or any(name.startswith(f"{each}.") for each in outermost):
                continue
            is_named = bool(_TARGET.search(name))
            if self._is_trained(module) and not is_named:
                continue
            twins = [
                other
                for other, twin in modules.items()
                if layouts[other] == layouts[name] and not _TARGET.search(other)
                if self._is_trained(twin)
            ]
            copies = [other for other in twins if _are_equal(module, modules[other])]
            # A single layer of that name may predict a target, and a copy of one may be a chance.
            if not (copies or (twins and is_named and len(layouts[name]) > 2)):
                continue
            online = next(filter(None, copies or twins), "")  # The whole model has no name.
            outermost.append(name)
            is_fixed = bool(_FIXED.search(f"{name} {online}"))
            is_fixed |= bool(_FIXED_UNLESS_Q.search(name)) and not self._is_q_learning
            if not is_fixed and _share_memory(module, modules[online]):
                seen = f"The target network {name} has the very weights of {online or 'the model'}."
                self._verdicts.found("target_network_trained", seen)
            else:
                pairs = zip(
                    module.named_parameters(name), modules[online].parameters(), strict=True
                )
                remembered = [(_Remembered(*own), _Remembered("", twin)) for own, twin in pairs]
                yield _Target(name, module, online, not is_fixed, remembered, self._first_step)

    def _is_trained(self, module: nn.Module) -> bool:
        return any(id(weights) in self._trained for weights in module.parameters())

    def see_gradients(self, policy: str, weights: Tensors, gradients: Tensors) -> None:
        """Take in an update of one optimizer, or of one policy."""
        self._updates[policy] += 1
        if self._updates[policy] == 1:
            trainable = {name: each for name, each in weights.items() if each.requires_grad}
            self._lacking[policy] = {
                name: _Lacking(_Remembered(name, each), is_zero=False)
                for name, each in trainable.items()
                if each.numel() and not (name in gradients and gradients[name].to_dense().any())
            }
            self._layers[policy] = len(trainable)
        lacking = self._lacking.get(policy, {})
        for name in lacking.keys() & gradients.keys():
            if gradients[name].to_dense().any():
                del lacking[name]
            else:
                lacking[name] = lacking[name]._replace(is_zero=True)
        if not lacking:
            self._verdicts.passed("weight_without_gradient")

    def lacks_gradients(self, policy: str) -> bool:
        """Whether it still waits for the first gradient of any weight."""
        return bool(self._lacking.get(policy))

    def add_unseen(self, policy: str, updates: int) -> None:
        if policy in self._updates:
            self._updates[policy] += updates

    def see_leaves(self, leaves: Iterable[Tensor]) -> None:
        """Take in the tensors that one backward pass has filled."""
        reached = {id(leaf): leaf for leaf in leaves}
        for target in self._targets:
            own = reached.keys() & set(map(id, target.module.parameters()))
            if own and target.is_for_certain:
                seen = f"The target network {target.name} gets a gradient from the loss."
                self._verdicts.found("target_network_trained", seen)
                reached = {key: leaf for key, leaf in reached.items() if key not in own}
        if self._is_settled:
            return
        # An input with a gradient is new in each update, so only a weight is sighted twice.
        for key in reached.keys() - self._trained:
            name = self._names.get(
                key, f"a tensor of shape {list(reached[key].shape)} outside the model"
            )
            self._untrained.setdefault(key, _Remembered(name, reached[key]))
            self._sightings[key] += 1
        if not self._untrained:
            self._verdicts.passed("weight_not_in_optimizer")

    def after_iteration(self, step: int, trained: Iterable[Tensor] = ()) -> None:
        self._trained.update(map(id, trained))
        self._iterations.update(self._updates.keys())
        for policy in list(self._lacking):
            if has_waited(self._updates[policy], self._iterations[policy]):
                self._judge_lacking(policy, self._lacking.pop(policy))
        if not self._is_settled and not self._lacking:
            self._is_settled = True
            self._judge_untrained()
        for target in self._targets:
            if target.is_for_certain and target.pairs:
                self._judge_target(target, step)

    def _judge_lacking(self, policy: str, lacking: Mapping[str, _Lacking]) -> None:
        self._verdicts.passed("weight_without_gradient")
        if len(lacking) == self._layers[policy] and all(each.is_zero for each in lacking.values()):
            return  # While no reward has come, every gradient may be 0.
        of_targets = tuple(f"{target.name}." for target in self._targets)
        names = [
            name
            for name, (weights, is_zero) in lacking.items()
            if weights.tensor.requires_grad and (is_zero or not weights.has_changed)
            if not name.startswith(of_targets) and self._counts(name)
        ]
        if names:
            self._verdicts.policy = policy
            seen = (
                f"No gradient has reached {_listed(names)} in"
                f" {counted(self._updates[policy], 'update')}."
            )
            self._verdicts.found(
                "weight_without_gradient", seen, self._line_of(names[0], "forward")
            )

    def _judge_untrained(self) -> None:
        self._verdicts.passed("weight_not_in_optimizer")
        names = [
            each.name
            for key, each in self._untrained.items()
            if self._sightings[key] > 1 and key not in self._trained and not each.has_changed
            if self._counts(each.name)
        ]
        self._untrained = {}
        if names:
            order = list(self._names.values())
            names.sort(key=lambda name: order.index(name) if name in order else len(order))
            seen = f"The loss has a gradient by {_listed(names)}, but no optimizer changes that."
            self._verdicts.found(
                "weight_not_in_optimizer", seen, self._line_of(names[0], "__init__")
            )

    def _judge_target(self, target: _Target, step: int) -> None:
        still = [(own, twin) for own, twin in target.pairs if not own.has_changed]
        behind = [own.name for own, twin in still if twin.has_changed]
        if len(still) < len(target.pairs) and not behind:  # The rest are as still as their twins.
            self._verdicts.passed("target_network_frozen")
            target.changes += 1
            target.since_step = step
            target.pairs = [(own.anew(), twin.anew()) for own, twin in target.pairs]
            if target.changes == _CHANGES_OF_A_TARGET:
                target.pairs = []
        steps = step - target.since_step
        on_pixels = any(own.tensor.ndim > 3 for own, _ in target.pairs)
        period = _LONGEST_PERIOD_ON_PIXELS if on_pixels else _LONGEST_PERIOD
        updates = max(self._updates.values())
        if behind and steps > period and updates >= _UPDATES_IN_A_PERIOD:
            is_whole = len(still) == len(list(target.module.parameters()))
            what = f"The target network {target.name}" if is_whole else _listed(behind)
            seen = f"{what} has not changed in {steps:,} steps, and {target.online_name} has."
            self._verdicts.found("target_network_frozen", seen)
            target.pairs = []

    def _owners(self, layer: str) -> list[nn.Module]:
        """Return the modules that hold a layer, innermost first."""
        modules = self._model.named_modules()
        return [each for name, each in modules if not name or layer.startswith(f"{name}.")][::-1]

    def _counts(self, layer: str) -> bool:
        owners = self._owners(layer) if layer in self._names.values() else self._model.modules()
        return not self._only_users or line_of_method(owners, "__init__") is not None

    def _line_of(self, layer: str, method: str) -> str | None:
        return line_of_method(self._owners(layer), method, "__init__")


def _layout(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(weights.shape) for weights in module.parameters()]


def _are_equal(first: nn.Module, second: nn.Module) -> bool:
    """Whether one is a copy of the other. Layers of constants are equal by themselves."""
    pairs = list(zip(first.parameters(), second.parameters(), strict=True))
    is_drawn = any(own.numel() > 1 and (own != own.flatten()[0]).any() for own, _ in pairs)
    return is_drawn and all(torch.equal(own, twin.to(own)) for own, twin in pairs)


def _share_memory(first: nn.Module, second: nn.Module) -> bool:
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return all(own.data_ptr() == twin.data_ptr() for own, twin in pairs)


def _listed(names: Collection[str]) -> str:
    first, *others = names
    return f"{first} and {counted(len(others), 'other weight tensor')}" if others else first
