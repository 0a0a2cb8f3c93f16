"""On a library's trainer the audit needs nothing from the user, and spares the library."""

import gymnasium as gym
import pytest
import torch
from sb3_contrib import TQC, TRPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecNormalize
from torch import nn

from rl_metrics_plugin import APPO, IMPALA, attach
from tests.environments.test_check_env import Joined
from tests.marks import matrix
from tests.updates.audit.test_own_loops import named

ON_POLICY = {"n_steps": 64, "batch_size": 64, "seed": 0}
OFF_POLICY = {"learning_starts": 100, "train_freq": 8, "batch_size": 64, "seed": 0}


def cartpoles(**options):
    return make_vec_env("CartPole-v1", 2, env_kwargs={"max_episode_steps": 20}, **options)


def pendulums():
    return make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 20})


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, bug):
        super().__init__(space, 8)
        self.bug = bug
        self.layer = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3 * (bug == "dropout")))
        self.unregistered = [nn.Linear(8, 8) if bug == "list" else nn.Identity()]

    def forward(self, observations):
        features = self.unregistered[0](self.layer(observations))
        return features.detach() if self.bug == "detached" else features


def with_extractor(bug):
    extractor = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"bug": bug}}
    return PPO("MlpPolicy", cartpoles(), **{**ON_POLICY, "policy_kwargs": extractor})


class NewInfos(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        *outcome, infos = self.venv.step_wait()
        return *outcome, [{k: v for k, v in info.items() if k == "episode"} for info in infos]


MODELS = {
    "PPO": (lambda: PPO("MlpPolicy", VecNormalize(VecFrameStack(cartpoles(), 2)), **ON_POLICY), []),
    "A2C": (lambda: A2C("MlpPolicy", pendulums(), n_steps=16, use_sde=True, seed=0), []),
    "DQN": (lambda: DQN("MlpPolicy", cartpoles(), **OFF_POLICY), []),
    "SAC": (lambda: SAC("MlpPolicy", VecNormalize(pendulums()), **OFF_POLICY), []),
    "TD3": (lambda: TD3("MlpPolicy", pendulums(), **OFF_POLICY), []),
    "TQC": (lambda: TQC("MlpPolicy", pendulums(), **OFF_POLICY), []),
    "TRPO": (lambda: TRPO("MlpPolicy", cartpoles(), **ON_POLICY), []),
    "LSTM": (lambda: RecurrentPPO("MlpLstmPolicy", cartpoles(), n_epochs=2, **ON_POLICY), []),
    "own extractor": (lambda: with_extractor(None), []),
    "dropout": (lambda: with_extractor("dropout"), ["first_ratio_not_one"]),
    "detached": (lambda: with_extractor("detached"), ["weight_without_gradient"]),
    "list": (lambda: with_extractor("list"), ["weight_not_in_optimizer"]),
    "wrapper": (
        lambda: PPO("MlpPolicy", cartpoles(wrapper_class=Joined), **ON_POLICY),
        ["time_limit_terminates"],
    ),
    "lost infos": (
        lambda: PPO("MlpPolicy", NewInfos(cartpoles()), **ON_POLICY),
        ["time_limit_not_bootstrapped"],
    ),
    "no timeouts": (
        lambda: DQN(
            "MlpPolicy",
            cartpoles(),
            replay_buffer_kwargs={"handle_timeout_termination": False},
            **OFF_POLICY,
        ),
        ["time_limit_not_bootstrapped"],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_stable_baselines3(name, tmp_path, warned):
    build, expected = MODELS[name]
    with attach(model := build(), logdir=tmp_path):
        model.learn(640)
    assert (named(tmp_path), len(warned())) == (expected, len(expected))


class Custom(nn.Module):
    def __init__(self, observation_space, num_outputs, bug=None):
        super().__init__()
        self.bug = bug
        self.trunk = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3 * (bug == "dropout")))
        self.policy = nn.Linear(16, num_outputs)
        self.value = nn.Linear(16, 1)

    def forward(self, observations):
        features = self.trunk(observations)
        logits = self.policy(features)
        values = self.value(features)[..., 0]
        return (
            logits.softmax(-1) if self.bug == "softmax" else logits,
            values.detach() if self.bug == "detached" else values,
        )


@pytest.mark.parametrize("trainer", [APPO, IMPALA])
@pytest.mark.parametrize(
    ("bug", "expected"),
    [
        (None, []),
        ("softmax", ["normalized_twice"]),
        ("dropout", ["first_ratio_not_one"]),
        ("detached", ["weight_without_gradient"]),
    ],
)
def test_the_bundled_trainer(trainer, bug, expected, tmp_path):
    model = {"custom_model": Custom, "custom_model_config": {"bug": bug}}
    sizes = {"num_envs_per_worker": 4, "rollout_fragment_length": 16, "train_batch_size": 64}
    config = {"env": "CartPole-v1", "num_workers": 0, "seed": 0, "model": model, **sizes}
    algorithm = trainer(config=config | {"min_sample_timesteps_per_iteration": 256})
    with attach(algorithm, logdir=tmp_path) as run:
        for _ in range(3):
            algorithm.train()
    assert named(tmp_path) == expected
    assert "first_ratio_not_one" not in run.result["rl"]["health"].get("not_checked", {})


def rllib_ppo(stack, env="CartPole-v1"):
    from ray.rllib.algorithms.ppo import PPOConfig

    is_new = stack == "new"
    config = PPOConfig().api_stack(
        enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new
    )
    config = config.environment(env).env_runners(num_env_runners=0).debugging(seed=0)
    return config.training(train_batch_size=128, minibatch_size=32, num_epochs=1)


class JoinedCartPole(Joined):
    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=12))


@pytest.mark.parametrize("stack", ["new", matrix("old")])
@pytest.mark.parametrize(
    ("env", "expected"), [("CartPole-v1", []), (JoinedCartPole, ["time_limit_terminates"])]
)
def test_rllibs_own_model_passes_and_a_wrapper_is_seen(cluster, stack, env, expected, tmp_path):
    algorithm = rllib_ppo(stack, env).build_algo()
    with attach(algorithm, logdir=tmp_path) as run:
        for _ in range(3):
            algorithm.train()
    algorithm.stop()
    assert named(tmp_path) == expected
    assert (
        run.result["rl"]["health"]["not_checked"]
        .keys()
        .isdisjoint({"first_ratio_not_one", "batch_broadcast"})
    )


def test_a_custom_module_of_rllibs_is_seen(cluster, tmp_path):
    from ray.rllib.core.rl_module.apis import ValueFunctionAPI
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.core.rl_module.torch import TorchRLModule

    class Module(TorchRLModule, ValueFunctionAPI):
        def setup(self):
            self.policy = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Linear(16, 2))
            self.value = nn.Linear(4, 1)

        def _forward(self, batch, **_):
            return {"action_dist_inputs": torch.softmax(self.policy(batch["obs"]), -1)}

        def compute_values(self, batch, embeddings=None):
            return self.value(batch["obs"])[..., 0]

    algorithm = rllib_ppo("new").rl_module(rl_module_spec=RLModuleSpec(Module)).build_algo()
    with attach(algorithm, logdir=tmp_path):
        algorithm.train()
    algorithm.stop()
    assert set(named(tmp_path)) == {"normalized_twice", "first_ratio_not_one"}
