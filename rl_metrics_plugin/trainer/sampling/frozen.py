"""An opponent that plays with weights which are not trained: a snapshot, or another run's."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from rl_metrics_plugin.common.action_masks import find_mask, stack_masks
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer.envs.spaces import action_at
from rl_metrics_plugin.trainer.envs.turns import Turn
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.sampling.rollout import without_illegal_actions


def models_with(specs: Mapping[str, ModelSpec], weights: Mapping[str, Array]) -> dict[str, Model]:
    """Build a model on the CPU for each policy, from its flat weights."""
    models = {policy: Model(spec).eval() for policy, spec in specs.items()}
    for policy, model in models.items():
        model.load_flat_weights(weights[policy])
    return models


class FrozenOpponent:
    """Draws its actions, since two greedy players would repeat one game."""

    def __init__(
        self, models: Mapping[str, Model], policy_of: Mapping[str, str] | None, seed: int
    ) -> None:
        """`policy_of` goes by the agent's name. Without it, each turn names its policy."""
        self._models = models
        self._policy_of = policy_of
        self._rng = np.random.default_rng([seed, 3])
        self._states: dict[tuple[int, Hashable], Array] = {}

    def act(self, turns: Sequence[Turn]) -> Sequence[Any]:
        by_policy: dict[str, list[int]] = {}
        for index, turn in enumerate(turns):
            policy = self._policy_of[str(turn.agent)] if self._policy_of else turn.policy
            by_policy.setdefault(policy, []).append(index)
        actions: dict[int, Any] = {}
        for policy, indices in by_policy.items():
            drawn = self._draw(self._models[policy], [turns[index] for index in indices])
            actions |= {index: action_at(drawn, row) for row, index in enumerate(indices)}
        return [actions[index] for index in range(len(turns))]

    def _draw(self, model: Model, turns: Sequence[Turn]) -> Any:
        places = [(turn.environment, turn.agent) for turn in turns]
        state = model.initial_state(len(turns))
        for row, turn in enumerate(turns if model.state_size else ()):
            if not turn.is_first:
                state[row] = self._states[places[row]]
        leaves = model.policy_observations.stack([turn.observation for turn in turns])
        outputs, state = model.step(leaves, np.zeros(len(turns), bool), state)
        if model.state_size:
            self._states.update(zip(places, state, strict=True))

        masks = (find_mask(turn.observation, turn.info) for turn in turns)
        outputs = without_illegal_actions(
            outputs, stack_masks(masks, model.spec.action_space), model
        )
        return model.distribution.to_env(model.distribution.sample(outputs, self._rng))
