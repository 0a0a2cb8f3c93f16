"""No illegal action is ever drawn."""

import math

import gymnasium as gym
import numpy as np
import pytest
import tree
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from pettingzoo import ParallelEnv

from rl_metrics_plugin import APPO, IMPALA, StepZero, attach, load_policy
from rl_metrics_plugin.common.action_masks import sample_legal
from tests.experiments import STACKS, ppo
from tests.trainer.probes import MINIBATCHES, TINY, stats, trainer


class Doors(gym.Env):
    """Two of four doors are open, and the higher one is rewarded. A shut one raises."""

    action_space = spaces.Discrete(4)

    def __init__(self, config):
        self.place, self.refuses = config.get("place"), config.get("refuses", True)
        doors = spaces.Box(0, 1, (4,))
        is_in_observation = self.place == "observation"
        self.observation_space = (
            spaces.Dict(doors=doors, action_mask=doors) if is_in_observation else doors
        )

    def show(self, doors):
        self.open = doors.astype(np.float32)
        if self.place == "observation":
            return {"doors": self.open, "action_mask": self.open}, {}
        return self.open, {"action_mask": doors.astype(np.int8)} if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(self.np_random.permutation([1, 1, 0, 0]))

    def step(self, action):
        if not self.open[action] and self.refuses:
            raise ValueError("that door is shut")
        reward, self.steps = float(action == self.open.nonzero()[0][-1]), self.steps + 1
        observation, info = self.show(self.np_random.permutation([1, 1, 0, 0]) * (self.steps < 3))
        return observation, reward, False, self.steps == 3, info


class TwoPlayers(ParallelEnv):
    def __init__(self, config):
        self.games = {"a": Doors(config), "b": Doors(config)}
        self.possible_agents = list(self.games)

    def observation_space(self, agent):
        return self.games[agent].observation_space

    def action_space(self, agent):
        return Doors.action_space

    def by_agent(self, rows):
        return [dict(zip(self.games, column, strict=True)) for column in zip(*rows, strict=True)]

    def reset(self, seed=None, options=None):
        self.agents = list(self.games)
        return self.by_agent(game.reset(seed=seed) for game in self.games.values())

    def step(self, actions):
        outcome = self.by_agent(game.step(actions[agent]) for agent, game in self.games.items())
        self.agents = [agent for agent in self.agents if not outcome[3][agent]]
        return outcome


def vector(mode):
    return lambda config: SyncVectorEnv(
        [lambda: Doors(config)] * config.num_envs, autoreset_mode=mode
    )


PLACES = pytest.mark.parametrize("place", ["observation", "info"])
HAS_MODES = pytest.mark.skipif(not hasattr(gym.vector, "AutoresetMode"), reason="gymnasium 1.0")


@PLACES
@pytest.mark.parametrize(
    "env",
    [
        Doors,
        TwoPlayers,
        *(pytest.param(vector(m), marks=HAS_MODES) for m in ("NextStep", "SameStep")),
    ],
)
@pytest.mark.parametrize(("kind", "base"), [(IMPALA, TINY), (APPO, MINIBATCHES)])
def test_training_evaluation_and_step_zero_obey_the_mask(kind, base, env, place, tmp_path, warned):
    config = {"env": env, "env_config": {"place": place}, "evaluation_interval": 1, "lr": 0}
    with trainer(kind, base, **config) as built, attach(built, logdir=tmp_path):
        result = built.train()
    assert (
        result["rl"]["step_zero"]["random"]["episodes"]
        == result["rl"]["evaluation"]["episodes"]
        == 10
    )
    assert stats(result)["entropy"] == pytest.approx(math.log(2), abs=0.02)
    assert stats(result)["current_over_behaviour_mean"] == pytest.approx(1, abs=0.05)
    assert warned() == []


@PLACES
def test_a_masked_task_is_learned_and_the_loaded_policy_obeys_the_mask(place, tmp_path):
    with trainer(APPO, MINIBATCHES, env=Doors, env_config={"place": place}) as built:
        assert any(built.train()["episode_reward_mean"] > 2.8 for _ in range(20))
        policy, env = load_policy(built.save(str(tmp_path))), Doors({"place": place})
    for seed in range(50):
        observation, info = env.reset(seed=seed)
        assert env.open[policy.act(observation, info=info, explore=True)]
    if place == "info":
        with pytest.raises(ValueError, match=r"act\(observation, info=info\)"):
            policy.act(observation)


@PLACES
@pytest.mark.parametrize("stack", STACKS)
def test_the_random_baseline_obeys_the_mask_on_rllib(cluster, stack, place, tmp_path):
    def flattened(*_, **__):
        from ray.rllib.connectors.env_to_module import FlattenObservations

        return FlattenObservations()

    config = ppo(stack, Doors).environment(env_config={"place": place, "refuses": False})
    if stack == "new":
        config.env_runners(env_to_module_connector=flattened)
    algorithm = config.environment(disable_env_checking=True).build_algo()
    with attach(algorithm, logdir=tmp_path, callbacks=[StepZero(episodes=100)]):
        baselines = algorithm.train()["rl"]["step_zero"]
    algorithm.stop()
    assert baselines["random"]["return_mean"] == pytest.approx(3 / 2, abs=0.3)  # Unmasked: 3 / 4.


def test_a_refused_random_baseline_is_left_out_alone_with_advice_on_masks(tmp_path, warned):
    built_so_far = []

    def env(
        config,
    ):  # The fourth is the random policy's: it follows the probe, the sampler and one more.
        built_so_far.append(config)
        return Doors({"refuses": len(built_so_far) == 4})

    with trainer(env=env, num_envs_per_worker=1) as built, attach(built, logdir=tmp_path):
        assert list(built.train()["rl"]["step_zero"]) == ["untrained"]
    (warning,) = warned()
    assert "random baseline is left out" in warning
    assert 'info["action_mask"]' in warning


def test_a_mask_of_the_wrong_size_is_not_ignored_in_silence(warned):
    class Three(Doors):
        action_space = spaces.Discrete(3)

    with trainer(env=Three, env_config={"place": "info", "refuses": False}) as built:
        built.train()
    assert ["action_mask is not used: it has 4 entries" in each for each in warned()] == [True]


@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (spaces.Discrete(3, start=5), [0, 1, 1], {(6,), (7,)}),
        (spaces.Discrete(2), [0, 0], {(0,), (1,)}),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        (spaces.Dict(b=spaces.Discrete(2), a=spaces.MultiBinary(1)), [1, 0, 0, 1], {(1, 0)}),
    ],
)
def test_random_actions_cover_exactly_the_legal_ones(space, mask, legal):
    space.seed(0)
    drawn = [sample_legal(space, np.array(mask, bool)) for _ in range(50)]
    assert all(map(space.contains, drawn))
    assert {tuple(np.hstack(tree.flatten(action))) for action in drawn} == legal
