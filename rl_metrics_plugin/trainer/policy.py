"""A trained policy, loaded to act or to be evaluated. It needs no Ray."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rl_metrics_plugin.common.action_masks import MASK, find_mask, flat_mask, mask_parts
from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.nested import Array
from rl_metrics_plugin.trainer import checkpoint as checkpoints
from rl_metrics_plugin.trainer.best_checkpoint import LoadedCheckpoint, Which, find_checkpoint
from rl_metrics_plugin.trainer.envs.batched import open_envs
from rl_metrics_plugin.trainer.envs.scripted import ScriptedPlayer
from rl_metrics_plugin.trainer.envs.sequences import SequenceTooLongError
from rl_metrics_plugin.trainer.envs.source import EnvSource
from rl_metrics_plugin.trainer.envs.spaces import Observations, Space, action_at, describe
from rl_metrics_plugin.trainer.models.description import describe_space
from rl_metrics_plugin.trainer.models.model import Model, ModelSpec
from rl_metrics_plugin.trainer.sampling.rollout import (
    Played,
    play_episodes,
    roll_out,
    scripted_actions,
    uniform_actions,
    without_illegal_actions,
)
from rl_metrics_plugin.updates.tensors import has_blown_up

Player = Literal["policy", "random"] | ScriptedPlayer

_MOST_ENVS = 16
_SEED_SPACING = 1_000_003  # So that two evaluations with other seeds share no start.


class Policy:
    """Acts in one environment, or in a batch of them.

    Attributes:
        observation_space: That of one environment.
        action_space: That of one environment.
        module: An `nn.Module` from a batch of raw observations to greedy actions.
        checkpoint: The path of the checkpoint that the policy is from.
    """

    def __init__(self, model: Model, seed: int | None, checkpoint: str = "") -> None:
        self._model = model
        self.module = GreedyPolicy(model).eval()
        self._rng = np.random.default_rng(seed)
        self.checkpoint = checkpoint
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

    def act(
        self, observation: Any, *, explore: bool = False, info: Any = None, action_masks: Any = None
    ) -> Any:
        """Return the most likely legal action, or with `explore` one drawn as in training.

        Pass the environment's `info` if that is where its `action_mask` is, or what its method
        `action_masks()` returns.
        """
        outputs = self._outputs(observation, info, action_masks, is_batch=False)
        return action_at(self._choose(outputs, explore=explore), 0)

    def act_batch(
        self,
        observations: Any,
        *,
        explore: bool = False,
        info: Any = None,
        action_masks: Any = None,
    ) -> Any:
        """Do what `act` does for a batch of observations, as a vector environment gives them."""
        outputs = self._outputs(observations, info, action_masks, is_batch=True)
        return self._choose(outputs, explore=explore)

    def action_probabilities(
        self, observation: Any, *, info: Any = None, action_masks: Any = None
    ) -> Array:
        """Return the probability of each `Discrete` action. For an LSTM, this is a step too."""
        if not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(
                f"action_probabilities needs Discrete actions, not {self.action_space}."
            )
        outputs = self._outputs(observation, info, action_masks, is_batch=False)
        return torch.from_numpy(outputs[0]).double().softmax(0).numpy()

    def _choose(self, outputs: Array, *, explore: bool) -> Any:
        distribution = self._model.distribution
        actions = distribution.sample(outputs, self._rng) if explore else distribution.mode(outputs)
        return distribution.to_env(actions)

    def _outputs(self, observation: Any, info: Any, action_masks: Any, *, is_batch: bool) -> Array:
        model = self._model
        (leaves, rows) = self._leaves(observation, is_batch)
        given = find_mask(observation, info) if action_masks is None else np.asarray(action_masks)
        mask = flat_mask(given, self.action_space, rows)
        if mask is None and model.spec.has_mask_in_info:
            raise ValueError(
                'This policy was trained with info["action_mask"] or action_masks(), and without it'
                " would pick illegal actions. Call act(observation, info=info), or pass"
                " action_masks=env.action_masks()."
            )
        return self._step(leaves if rows else [leaf[None] for leaf in leaves], mask)

    def act_on_leaves(self, leaves: list[Array], mask: Any) -> Any:
        """Do what `act_batch` does, for observations in the form of an exported model's inputs."""
        flat = flat_mask(mask, self.action_space, (len(leaves[0]),))
        return self._choose(self._step(leaves, flat), explore=False)

    def _step(self, batch: list[Array], mask: Array | None) -> Array:
        model = self._model
        count = len(batch[0])
        if self._state is None or not model.state_size:
            self._state = model.initial_state(count)
        if len(self._state) != count:
            raise ValueError(
                f"The LSTM has a state for {len(self._state)} environments, and this call has"
                f" {count}. Call reset() first."
            )
        outputs, self._state = model.step(batch, np.zeros(count, bool), self._state)
        masks = None if mask is None else mask.reshape(count, -1)
        return without_illegal_actions(outputs, masks, model)

    def _leaves(self, observation: Any, is_batch: bool) -> tuple[list[Array], tuple[int, ...]]:
        """Return an observation's arrays, and the shape of its batch, which is () for one."""
        expected = "act_batch takes a batch" if is_batch else "act takes one observation"
        expected += f" of {self._described_space}"
        reader = self._model.policy_observations
        try:
            leaves = reader.flatten_batch(observation) if is_batch else reader.flatten(observation)
        except SequenceTooLongError:
            raise
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"{expected}, not {observation!r:.100}.") from None
        shapes = [space.shape or () for space in reader.leaves]
        rows = (leaves[0].shape[:1] or (0,)) if is_batch else ()
        for leaf, shape in zip(leaves, shapes, strict=True):
            if leaf.shape != (*rows, *shape) or rows == (0,):
                hint = (
                    " For a batch, use act_batch."
                    if leaf.shape[1:] == shape and not is_batch
                    else ""
                )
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
    custom_encoder: Any = None,
    custom_encoder_config: Mapping[str, Any] | None = None,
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
        custom_encoder: The class of a custom encoder.
        custom_encoder_config: The keyword arguments of that class.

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
        found = find_checkpoint(folder, which)
    if found.choice:
        Faults().warn(found.choice)
    code = {
        "custom_model": custom_model,
        "custom_model_config": custom_model_config,
        "custom_encoder": custom_encoder,
        "custom_encoder_config": custom_encoder_config,
    }
    model = load_model(found, policy_id, code)
    return Policy(model, seed, str(found.place) if is_path else checkpoint.path)


def load_model(found: LoadedCheckpoint, policy_id: str | None, code: Mapping[str, Any]) -> Model:
    """Build one policy's model from a checkpoint. `policy_id` may be None if it has only one."""
    policies = found.contents["policies"]
    if policy_id is None and len(policies) == 1:
        (policy_id,) = policies
    if policy_id not in policies:
        raise ValueError(f"policy_id must be one of {sorted(policies)}, not {policy_id!r}.")
    saved = policies[policy_id]
    for key in ("custom_model", "custom_encoder"):
        name = saved["spec"].get(key)
        part = key.removeprefix("custom_")
        if name and code.get(key) is None:
            raise ValueError(f"This policy has the custom {part} {name}. Pass it as {key}.")
        if not name and code.get(key) is not None:
            raise ValueError(f"This policy has the built-in {part}. Leave {key} out.")
    spec = checkpoints.rebuild_model(saved["spec"], code)
    model = Model(spec).eval()
    checkpoints.check_fit(saved, model)
    model.load_state_dict(saved["model"])
    if not all(p.isfinite().all() for p in model.parameters()) or has_blown_up(saved["model"]):
        Faults().warn(
            f"The weights in {found.place} are NaN or infinite, so this policy's actions mean"
            " nothing. Load an earlier checkpoint."
        )
    return model


class GreedyPolicy(nn.Module):
    """Picks the most likely legal actions, with the scaling of observations and actions inside.

    Attributes:
        model: The network, with its observation scalers.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self._dtypes = [
            torch.from_numpy(np.zeros(0, d)).dtype for d in model.policy_observations.dtypes
        ]

    def forward(
        self, observations: Any, action_mask: Tensor | None = None, state: Tensor | None = None
    ) -> Any:
        """Return the actions, or with an LSTM the actions and the next state.

        Args:
            observations: A tensor with one row for each environment, or a dict or tuple of those.
            action_mask: [rows, choices], for a mask that is not part of the observation.
            state: [rows, state size] for an LSTM. It is all zeros at the start of an episode.
        """
        model = self.model
        parts = zip(model.policy_observations.select(observations), self._dtypes, strict=True)
        leaves = [leaf.to(dtype) for leaf, dtype in parts]
        rows = leaves[0].shape[0]
        if state is None:
            state = leaves[0].new_zeros(rows, model.state_size, dtype=torch.float32)
        first = leaves[0].new_zeros(1, rows, dtype=torch.bool)
        outputs, _, state, _ = model.run([x[None] for x in leaves], first, state, with_values=False)
        if any(path[:1] == (MASK,) for path in model.policy_observations.paths):
            masks = mask_parts(observations[MASK], model.spec.action_space)
            action_mask = torch.cat([mask.reshape(rows, -1) != 0 for mask in masks], 1)
        actions = model.distribution.greedy(self._masked(outputs[0], action_mask))
        return (actions, state) if model.state_size else actions

    def _masked(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """Do what `without_illegal_actions` does for arrays."""
        distribution = self.model.distribution
        logits = distribution.num_outputs - 2 * distribution.num_log_stds
        if mask is None or not self.model.spec.obeys_masks or mask.shape[1] != logits:
            return outputs
        legal = mask.bool()
        if distribution.mask_order:
            legal = legal[:, distribution.mask_order]
        parts = [
            outputs[:, own].masked_fill(~legal[:, own] & legal[:, own].any(1, True), -math.inf)
            for own in distribution.choices
        ]
        return torch.cat([*parts, outputs[:, logits:]], 1)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Rolls out `models`, by policy id, in the environment of `source`."""

    models: Mapping[str, Model]
    source: EnvSource
    seed: int
    max_steps: int  # An episode that takes more is cut short.

    def check_spaces(self) -> None:
        """Raise unless each policy fits the agents that it is to play."""
        check_environment(
            {policy: model.spec for policy, model in self.models.items()}, self.source
        )

    def play(
        self, player: Player, episodes: int, on_episodes: Callable[[int], None], *, explore: bool
    ) -> Played:
        """Play the policy, a random one or a user's function. All get the same starts."""
        with closing(open_envs(self.source, min(episodes, _MOST_ENVS))) as envs:
            seed = self.seed * _SEED_SPACING % 2**30  # Each episode takes the next seed.
            override = None
            if isinstance(player, ScriptedPlayer):
                override = scripted_actions(envs, player)
            elif player == "random":
                override = uniform_actions(envs, seed)
            start = functools.partial(
                roll_out, self.models, envs, override=override, explore=explore
            )
            return play_episodes(
                start, envs, episodes, seed, max_steps=self.max_steps, on_episodes=on_episodes
            )


def check_environment(specs: Mapping[str, ModelSpec], source: EnvSource) -> None:
    with closing(open_envs(source, 1)) as envs:
        for policy, slots in envs.slots.items():
            if policy not in specs:
                raise ValueError(
                    f"The environment needs the policy {policy!r}, and the checkpoint has"
                    f" {', '.join(specs)}."
                )
            check_spaces(policy, specs[policy], slots.reader.space, slots.action_space)


def check_spaces(
    policy: str, spec: ModelSpec, observation_space: Space, action_space: Space
) -> None:
    """Raise unless a policy can play an agent that has these spaces."""
    for kind, ours, theirs, form in (
        ("observation", spec.observation_space, observation_space, _layout),
        ("action", spec.action_space, action_space, describe),
    ):
        if form(ours) != form(theirs):
            raise ValueError(
                f"The environment does not fit the policy {policy}: its {kind} space is"
                f" {describe_space(theirs, ours)}, and the policy was trained on"
                f" {describe_space(ours, theirs)}."
            )


def _layout(space: Space) -> list[Any]:
    """Describe what a network needs of a space. The bounds of a Box may differ."""
    observations = Observations(space)
    return [
        (path, leaf.shape, dtype, None if "Box" in describe(leaf) else describe(leaf))
        for path, leaf, dtype in zip(
            observations.paths, observations.leaves, observations.dtypes, strict=True
        )
    ]
