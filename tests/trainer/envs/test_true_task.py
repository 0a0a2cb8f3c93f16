"""The trainer learns the task that it was given, or refuses it by name."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin import IMPALA, attach, load_policy
from rl_metrics_plugin.trainer.config import ConfigError
from rl_metrics_plugin.trainer.envs.batched import open_envs
from rl_metrics_plugin.trainer.envs.source import EnvSource, find_spec
from rl_metrics_plugin.trainer.models.architecture import grid_of
from tests.cli.test_policies import AnySpaces
from tests.trainer.probes import TINY, trainer

same_step = pytest.mark.skipif(
    not hasattr(gym.vector, "AutoresetMode"), reason="this gymnasium has only one way to reset"
)


class MoveAndAttack(gym.Env):
    """Its actions are not in the order of their names. Only move 0 with attack 2 is legal."""

    action_space = spaces.Dict(move=spaces.Discrete(2), attack=spaces.Discrete(3))
    MASKS = {  # noqa: RUF012
        "flat": np.int8([1, 0, 0, 0, 1]),
        "nested": {"attack": np.int8([0, 0, 1]), "move": np.int8([1, 0])},
    }
    MASK_SPACES = {  # noqa: RUF012
        "flat": spaces.MultiBinary(5),
        "nested": spaces.Dict(attack=spaces.MultiBinary(3), move=spaces.MultiBinary(2)),
    }

    def __init__(self, form="flat", place="info"):
        in_observation = {"action_mask": self.MASK_SPACES[form]} if place == "observation" else {}
        self.observation_space = spaces.Dict(x=spaces.Box(-1, 1, (1,)), **in_observation)
        self.observation, self.info = {"x": np.zeros(1, np.float32)}, {}
        getattr(self, place)["action_mask"] = self.MASKS[form]

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        is_legal = (action["move"], action["attack"]) == (0, 2)
        return self.observation, float(is_legal), True, False, self.info


@pytest.mark.parametrize("place", ["info", "observation"])
@pytest.mark.parametrize("form", ["flat", "nested"])
def test_a_mask_follows_the_action_spaces_own_order(tmp_path, form, place):
    env = MoveAndAttack(form, place)
    with trainer(env=MoveAndAttack, env_config={"form": form, "place": place}) as built:
        with attach(built, logdir=tmp_path):
            rl = built.train()["rl"]
        built.save(str(tmp_path / "saved"))
    assert (rl["sampling"]["return_min"], rl["step_zero"]["random"]["return_min"]) == (1, 1)

    policy = load_policy(tmp_path / "saved")
    assert policy.act(env.observation, info=env.info, explore=True) == {"move": 0, "attack": 2}
    batch = gym.vector.utils.concatenate(
        env.observation_space,
        [env.observation],
        gym.vector.utils.create_empty_array(env.observation_space),
    )
    tensors = torch.utils.data.default_convert(batch)
    mask = torch.tensor(MoveAndAttack.MASKS["flat"][None]) if place == "info" else None
    assert {key: int(x) for key, x in policy.module(tensors, mask).items()} == {
        "move": 0,
        "attack": 2,
    }


@same_step
@pytest.mark.parametrize("scale", [1, 0.01])
def test_same_step_statistics_give_the_true_return(scale):
    def make(config):
        copies = [lambda: gym.make("CartPole-v1")] * 8
        envs = gym.vector.SyncVectorEnv(copies, autoreset_mode="SameStep")
        recorded = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        return gym.wrappers.vector.TransformReward(recorded, lambda rewards: rewards * scale)

    with trainer(env=make, min_sample_timesteps_per_iteration=1000) as built:
        sampling = built.train()["rl"]["sampling"]
    assert sampling["return_mean"] == sampling["length_mean"]


def breakout(**config):
    pytest.importorskip("ale_py", reason="the extra atari is not installed")
    return open_envs(EnvSource(find_spec("ALE/Breakout-v5"), config), 1, worker=1)


@pytest.mark.parametrize("episodic_life", [False, True])
def test_atari_with_same_step_resets_reports_whole_games(episodic_life):
    envs, rng = (
        breakout(autoreset_mode="SameStep", episodic_life=episodic_life),
        np.random.default_rng(0),
    )
    envs.reset(0)
    games, paid, ends = [], 0, 0
    while len(games) < 3:
        rewards, _ = envs.step({"default_policy": rng.integers(4, size=1)})["default_policy"]
        paid, ends = paid + rewards[0], ends + envs.ended[0]
        games += [episode for _, episode in envs.take_finished()]
    assert ends == 3 * (5 if episodic_life else 1)
    assert sum(game.total_return for game in games) == paid
    assert sum(game.length for game in games) == envs.steps


@pytest.mark.parametrize("option", [{"obs_type": "ram"}, {"mode": 0}, {"batch_size": 1}])
def test_an_atari_option_that_cannot_work_is_refused_by_name(option):
    with pytest.raises(ConfigError, match=f"cannot take {next(iter(option))}: .* env_wrappers"):
        breakout(**option)


def test_atari_takes_gymnasiums_names_for_colour_and_rendering():
    assert breakout(obs_type="rgb", render_mode="rgb_array").observation_space.shape[-1] == 3


NUMBERS = spaces.Box(0, 1, (2,))


@pytest.mark.parametrize(
    "part",
    [
        spaces.Sequence(spaces.Sequence(NUMBERS)),
        spaces.Graph(NUMBERS, None),
        spaces.OneOf([NUMBERS]),
    ],
)
def test_numbers_that_no_network_can_read_are_an_error(part):
    env_config = {"observations": spaces.Dict(x=NUMBERS, jobs=part), "actions": spaces.Discrete(2)}
    with pytest.raises(ConfigError, match=rf"read jobs \({type(part).__name__}\).* Pad them"):
        IMPALA(config={**TINY, "env": AnySpaces, "env_config": env_config})


class OwnNormalizer(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.running_mean, self.count = 0, 0

    def observation(self, observation):
        return observation - self.running_mean


@pytest.mark.parametrize(
    "settings",
    [
        {"env_wrappers": ["gymnasium.wrappers.NormalizeObservation", gym.Wrapper]},
        {"env_wrappers": [OwnNormalizer]},
        {"env": lambda: gym.wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1", 2))},
        {
            "env": lambda: gym.make_vec(
                "Acrobot-v1", 2, wrappers=[gym.wrappers.NormalizeObservation]
            )
        },
    ],
)
def test_a_running_normalizer_is_refused_with_the_setting_to_use(settings):
    with pytest.raises(ConfigError, match=r"running statistics.* observation_filter"):
        IMPALA(config={**TINY, **settings})


def test_a_frozen_normalizer_and_one_of_rewards_are_accepted():
    def make():
        env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
        env.update_running_mean = False
        return gym.wrappers.NormalizeReward(env)

    with trainer(env=make) as built:
        assert built.train()["rl"]["step"] > 0


class Remembers(torch.nn.Module):
    seen = None

    def __init__(self, space, num_outputs):
        super().__init__()
        self.layer = torch.nn.Linear(2, num_outputs + 1)

    def forward(self, observations):
        Remembers.seen = observations
        return self.layer(observations["costs"]).split([2, 1], 1)


@pytest.mark.parametrize("setting", ["auto", "NoFilter"])
def test_a_custom_model_gets_scaled_observations_in_their_own_layout(tmp_path, setting):
    space = spaces.Dict(
        costs=spaces.Box(1000, 9000, (2,)), frames=spaces.Box(0, 255, (2, 40, 36), np.uint8)
    )
    env_config = {"observations": space, "actions": spaces.Discrete(2)}
    settings = {"model": {"custom_model": Remembers}, "observation_filter": setting}
    with trainer(base=TINY, env=AnySpaces, env_config=env_config, **settings) as built:
        built.train()
        built.save(str(tmp_path))
    observation = {**space.sample(), "costs": np.float32([5000, 9000])}
    load_policy(tmp_path, custom_model=Remembers).act(observation)
    costs, frames = (Remembers.seen[key][0].numpy() for key in ("costs", "frames"))
    if (
        setting == "auto"
    ):  # A uniform draw's upper bound is the root of 3 deviations above its mean.
        np.testing.assert_allclose(costs, [0, 3**0.5], atol=0.3)
        np.testing.assert_allclose(frames, observation["frames"] / 255, rtol=1e-6)
    else:
        np.testing.assert_array_equal(costs, observation["costs"])
        np.testing.assert_array_equal(frames, observation["frames"])


@given(st.lists(st.integers(1, 7), min_size=2, max_size=4))
def test_any_grid_comes_back_in_its_own_layout(shape):
    if grid := grid_of(spaces.Box(0, 255, shape, np.uint8)):
        batch = torch.arange(6 * np.prod(shape)).reshape(2, 3, *shape)
        assert torch.equal(grid.as_given(grid.channels_last(batch)), batch)


@pytest.mark.slow
def test_rmsprop_learns_cartpole_with_its_defaults():
    base = {"env": "CartPole-v1", "num_workers": 0, "seed": 0}
    with trainer(base=base, opt_type="rmsprop", lr=5e-4) as built:
        assert any(built.train()["rl"]["sampling"]["return_mean"] > 150 for _ in range(8))
