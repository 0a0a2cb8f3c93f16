"""A trained policy, loaded to act. It needs no Ray."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from rl_metrics_plugin.common.action_masks import find_mask, flat_mask
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.diagnostics.tensors import has_blown_up

from . import checkpoint as checkpoints
from .checkpoint_search import Found, Which, find
from .envs.spaces import action_at
from .models.description import describe_space
from .models.greedy import GreedyPolicy
from .models.model import Model
from .sampling.masking import masked


class Policy:
    """Acts in one environment, or in a batch of them.

    Attributes:
        observation_space: That of one environment.
        action_space: That of one environment.
        module: An `nn.Module` from a batch of raw observations to greedy actions.
        checkpoint: The path of the checkpoint that the policy is from.
    """

    def __init__(self, model: Model, seed: int | None, checkpoint: str = "") -> None:
        self._model, self.module = model, GreedyPolicy(model).eval()
        self._rng, self.checkpoint = np.random.default_rng(seed), checkpoint
        self.observation_space = model.spec.observation_space
        self.action_space = model.spec.action_space
        self._state: Array | None = None
        self._described_space = describe_space(self.observation_space)

    def reset(self, ended: Any = None) -> None:
        """Clear an LSTM's state at the start of an episode. `ended` flags rows of a batch."""
        if ended is None or self._state is None:
            self._state = None
        elif np.shape(ended) != (len(self._state),):
            raise ValueError(f"reset takes a flag for each of the {len(self._state)} environments.")
        else:
            self._state = np.where(np.reshape(ended, (-1, 1)), np.float32(0), self._state)

    def act(self, observation: Any, *, explore: bool = False, info: Any = None) -> Any:
        """Return the most likely legal action, or with `explore` one drawn as in training.

        Pass the environment's `info` if that is where its `action_mask` is.
        """
        return action_at(self._act(observation, explore, info, is_batch=False), 0)

    def act_batch(self, observations: Any, *, explore: bool = False, info: Any = None) -> Any:
        """Do what `act` does for a batch of observations, as a vector environment gives them."""
        return self._act(observations, explore, info, is_batch=True)

    def _act(self, observation: Any, explore: bool, info: Any, *, is_batch: bool) -> Any:
        model, (leaves, rows) = self._model, self._leaves(observation, is_batch)
        mask = flat_mask(find_mask(observation, info), self.action_space, rows)
        if mask is None and model.spec.has_mask_in_info:
            raise ValueError(
                'This policy was trained with info["action_mask"], and without it would pick'
                " illegal actions. Call act(observation, info=info)."
            )
        batch = leaves if rows else [leaf[None] for leaf in leaves]
        count = len(batch[0])
        if self._state is None or not model.state_size:
            self._state = model.initial_state(count)
        if len(self._state) != count:
            raise ValueError(
                f"The LSTM has a state for {len(self._state)} environments, and this call has"
                f" {count}. Call reset() first."
            )
        outputs, self._state = model.step(batch, np.zeros(count, bool), self._state)
        outputs = masked(outputs, None if mask is None else mask.reshape(count, -1), model)
        distribution = model.distribution
        actions = distribution.sample(outputs, self._rng) if explore else distribution.mode(outputs)
        return distribution.to_env(actions)

    def _leaves(self, observation: Any, is_batch: bool) -> tuple[list[Array], tuple[int, ...]]:
        """Return an observation's arrays, and the shape of its batch, which is () for one."""
        expected = "act_batch takes a batch" if is_batch else "act takes one observation"
        expected += f" of {self._described_space}"
        try:
            leaves = self._model.observations.flatten(observation)
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"{expected}, not {observation!r:.100}.") from None
        shapes = [space.shape or () for space in self._model.observations.leaves]
        rows = (leaves[0].shape[:1] or (0,)) if is_batch else ()
        for leaf, shape in zip(leaves, shapes, strict=True):
            if leaf.shape != (*rows, *shape) or rows == (0,):
                hint = " For a batch, use act_batch." * (leaf.shape[1:] == shape and not is_batch)
                raise ValueError(f"{expected}, not shape {leaf.shape}.{hint}")
        return leaves, rows


@public
def load_policy(
    checkpoint: Any,
    *,
    policy_id: str | None = None,
    seed: int | None = None,
    custom_model: Any = None,
    custom_model_config: Mapping[str, Any] | None = None,
    which: Which = "best",
) -> Policy:
    """Load a policy that the bundled IMPALA or APPO has trained, to act with it. It needs no Ray.

    Args:
        checkpoint: The path or URI of a checkpoint, a trial or an experiment. Or a
            `tune.Checkpoint`, or what the trainer's `save()` returned.
        policy_id: The policy to load, if the checkpoint has several.
        seed: Seeds the actions that `act(observation, explore=True)` draws.
        custom_model: The class of a custom model, since a checkpoint holds no code.
        custom_model_config: The keyword arguments of that class.
        which: Of several checkpoints, the `"best"` by its mean return, or the `"latest"`.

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
        found = find(folder, which)
    if found.choice:
        Faults().tell(found.choice)
    model = load_model(found, policy_id, custom_model, custom_model_config)
    return Policy(model, seed, str(found.place) if is_path else checkpoint.path)


def load_model(
    found: Found,
    policy_id: str | None,
    custom_model: Any = None,
    custom_model_config: Mapping[str, Any] | None = None,
) -> Model:
    """Build one policy's model from a checkpoint. `policy_id` may be None if it has only one."""
    policies = found.contents["policies"]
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
    model = Model(spec).eval()
    checkpoints.check_fit(saved, model)
    model.load_state_dict(saved["model"])
    if not all(p.isfinite().all() for p in model.parameters()) or has_blown_up(saved["model"]):
        Faults().tell(
            f"The weights in {found.place} are NaN or infinite, so this policy's actions mean"
            " nothing. Load an earlier checkpoint."
        )
    return model
