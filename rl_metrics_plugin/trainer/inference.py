"""A trained policy, loaded to act. It needs no Ray."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from rl_metrics_plugin.common.action_masks import find_mask
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.public import public

from . import checkpoint as checkpoints
from .envs.spaces import action_at
from .models.model import Model
from .sampling.masking import masked


class Policy:
    """Acts in one environment. Call `reset` at the start of each episode, to clear an LSTM."""

    def __init__(self, model: Model, seed: int | None) -> None:
        self._model = model.eval()
        self._rng = np.random.default_rng(seed)
        self.observation_space = model.spec.observation_space
        self.action_space = model.spec.action_space
        self.reset()

    def reset(self) -> None:
        self._state = self._model.initial_state(1)

    def act(self, observation: Any, *, explore: bool = False, info: Any = None) -> Any:
        """Return the most likely legal action, or with `explore` one drawn as in training.

        Pass the environment's `info` if that is where its `action_mask` is.
        """
        mask = find_mask(observation, info)
        if mask is None and self._model.spec.has_mask_in_info:
            raise ValueError(
                'This policy was trained with info["action_mask"], and without it would pick'
                " illegal actions. Call act(observation, info=info)."
            )
        observations, distribution = self._model.observations, self._model.distribution
        leaves = observations.flatten(observation)
        for leaf, space in zip(leaves, observations.leaves, strict=True):
            if leaf.shape != space.shape:
                raise ValueError(f"act takes one observation of {space}, not shape {leaf.shape}.")
        batch = [leaf[None] for leaf in leaves]
        outputs, self._state = self._model.step(batch, np.zeros(1, bool), self._state)
        outputs = masked(outputs, None if mask is None else mask[None], self._model)
        actions = distribution.sample(outputs, self._rng) if explore else distribution.mode(outputs)
        return action_at(distribution.to_env(actions), 0)


@public
def load_policy(
    checkpoint: Any,
    *,
    policy_id: str | None = None,
    seed: int | None = None,
    custom_model: Any = None,
    custom_model_config: Mapping[str, Any] | None = None,
) -> Policy:
    """Load a policy that the bundled IMPALA or APPO has trained, to act with it. It needs no Ray.

    Args:
        checkpoint: A path, a URI, a `tune.Checkpoint`, or what the trainer's `save()` returned.
        policy_id: The policy to load, if the checkpoint has several.
        seed: Seeds the actions that `act(observation, explore=True)` draws.
        custom_model: The class of a custom model, since a checkpoint holds no code.
        custom_model_config: The keyword arguments of that class.

    Example:
        >>> trainer = APPO(config={"env": "CartPole-v1", "num_workers": 0})
        >>> policy = load_policy(trainer.save("checkpoint"))
        >>> action = policy.act(policy.observation_space.sample())
    """
    checkpoint = getattr(checkpoint, "checkpoint", checkpoint)
    is_path = not hasattr(checkpoint, "as_directory")  # A Checkpoint passes for a PathLike.
    if is_path and not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a path or a tune.Checkpoint, not {checkpoint!r}.")
    with nullcontext(checkpoint) if is_path else checkpoint.as_directory() as folder:
        policies = checkpoints.read(folder)["policies"]
    if policy_id is None and len(policies) == 1:
        (policy_id,) = policies
    if policy_id not in policies:
        raise ValueError(f"policy_id must be one of {sorted(policies)}, not {policy_id!r}.")
    saved = policies[policy_id]
    name = saved["spec"]["custom_model"]
    if (name is None) != (custom_model is None):
        raise ValueError(
            f"This policy has the custom model {name}. Pass it as custom_model."
            if name
            else "This policy has the built-in model. Leave custom_model out."
        )
    spec = checkpoints.rebuild_model(
        saved["spec"], custom_model=custom_model, custom_model_config=custom_model_config
    )
    model = Model(spec)
    checkpoints.check_fit(saved, model)
    model.load_state_dict(saved["model"])
    if not all(p.isfinite().all() for p in model.parameters()) or any(
        buffer.isnan().any() for buffer in model.buffers()
    ):
        Faults().tell(
            f"The weights in {checkpoint} are NaN or infinite, so this policy's actions mean"
            " nothing. Load an earlier checkpoint."
        )
    return Policy(model, seed)
