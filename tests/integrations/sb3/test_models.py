"""Real Stable-Baselines3 models, against their own logs and against unwatched twins."""

import math
import threading
import zipfile
from contextlib import closing, nullcontext, suppress

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from examples import sb3_tune
from rl_metrics_plugin import (
    Rule,
    attach,
    check_train_results,
    default_callbacks,
    explain,
    load_runs,
    replay,
)
from tests.board import Run
from tests.planted import Faulty, InfiniteSlope

OFF_POLICY = {"learning_starts": 32, "batch_size": 16, "buffer_size": 1000, "train_freq": 4}
SETTINGS = {
    PPO: {"n_steps": 64, "batch_size": 16, "n_epochs": 2},
    A2C: {"n_steps": 16},
    **dict.fromkeys((DQN, SAC, TD3), OFF_POLICY),
}
ALGORITHMS = list(SETTINGS)


def task(kind):
    return "Pendulum-v1" if kind in (SAC, TD3) else "CartPole-v1"


def build(kind, env=None, policy="MlpPolicy", **settings):
    env = env or gym.make(task(kind), max_episode_steps=25)
    return kind(policy, env, seed=0, policy_kwargs={"net_arch": [16]}, **SETTINGS[kind] | settings)


def weights(model):
    return [value.numpy().tobytes() for value in model.policy.state_dict().values()]


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_each_algorithm_is_watched_and_unchanged(kind, tmp_path, warned):
    plain = build(kind).learn(256)
    model = build(kind)
    with attach(model, logdir=tmp_path / "log") as run:
        assert model.learn(256) is model
        model.save(tmp_path / "model.zip")
    assert weights(model) == weights(plain)
    assert vars(model).keys() == vars(plain).keys()
    with zipfile.ZipFile(tmp_path / "model.zip") as stored:
        assert not [name for name in stored.namelist() if b"rl_metrics" in stored.read(name)]
    assert vars(kind.load(tmp_path / "model.zip")).keys().isdisjoint({"learn", "__getstate__"})

    check_train_results(run.result)
    rl, board = run.result["rl"], Run(tmp_path / "log")
    returns = [episode["r"] for episode in model.ep_info_buffer]
    assert rl["sampling"]["return_mean"] == pytest.approx(np.mean(returns))
    assert (rl["step"], rl["sampling"]["episodes"]) == (256, len(returns))
    assert rl["step_zero"].keys() == {"untrained", "random"}
    assert board.steps("sampling/return_mean")[0] == 0
    policies = {SAC: {"actor", "critic", "ent_coef"}, TD3: {"actor", "critic"}}
    assert rl["gradients"].keys() == policies.get(kind, {"default_policy"})
    loss = {DQN: "q_loss", SAC: "critic_loss", TD3: "critic_loss_total"}.get(kind, "value_loss")
    assert rl["learner"]["default_policy"][loss] > 0
    assert board.tags("histograms")
    assert warned() == []


def test_metrics_equal_its_own_log_one_rollout_earlier_and_norms_its_own(tmp_path, monkeypatch):
    model, seen, clip = build(PPO), [], torch.nn.utils.clip_grad_norm_
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *a: seen.append(float(clip(*a))))
    model.set_logger(configure(str(tmp_path / "theirs"), ["csv"]))
    with attach(model, logdir=tmp_path / "ours"):
        model.learn(256)
    theirs, ours = (pd.read_csv(tmp_path / name / "progress.csv") for name in ("theirs", "ours"))
    assert ours["rl/step"].tolist() == theirs["time/total_timesteps"].tolist()
    assert ours["rl/sampling/return_mean"].tolist() == pytest.approx(theirs["rollout/ep_rew_mean"])
    learner = ours.rename(columns=lambda name: name.removeprefix("rl/learner/default_policy/"))[:-1]
    assert learner["entropy"].tolist() == pytest.approx(-theirs["train/entropy_loss"][1:].values)
    assert learner["behaviour_kl"].tolist() == pytest.approx(theirs["train/approx_kl"][1:].values)
    assert "q_loss" not in learner
    by_result = np.reshape(seen, (4, -1))
    for name, expected in (("before", by_result), ("after", np.minimum(by_result, 0.5))):
        column = ours[f"rl/gradients/default_policy/norm_{name}_clip_mean"]
        assert column.tolist() == pytest.approx(expected.mean(1), rel=1e-4)


def lower_the_limit(model):
    model.max_grad_norm = 0.01


def freeze_the_heads(model):
    for layer in (model.policy.action_net, model.policy.value_net):
        layer.requires_grad_(False).zero_grad()


def train_only_the_actor(model):
    actor = model.policy.mlp_extractor.policy_net, model.policy.action_net
    model.policy.optimizer = torch.optim.Adam(torch.nn.ModuleList(actor).parameters())


def stop_training_the_value_head(model):
    del model.policy.optimizer.param_groups[0]["params"][-2:]


def replace_the_value_head(model):
    model.policy.value_net = torch.nn.Linear(16, 1)


def run_an_auxiliary_loss(model):
    model.policy.mlp_extractor.policy_net(torch.ones(4)).sum().backward()


def train_an_unused_layer(model):
    model.policy.unused = torch.nn.Linear(1, 1)
    model.policy.optimizer.add_param_group({"params": model.policy.unused.parameters()})


@pytest.mark.parametrize(
    ("kind", "at_start", "midway"),
    [
        *((kind, None, None) for kind in (A2C, SAC, TD3)),
        (PPO, None, lower_the_limit),
        (DQN, None, lower_the_limit),
        (PPO, None, freeze_the_heads),
        (PPO, None, train_only_the_actor),
        (PPO, None, stop_training_the_value_head),
        (PPO, None, replace_the_value_head),
        (PPO, None, run_an_auxiliary_loss),
        (PPO, train_only_the_actor, None),
        (PPO, train_an_unused_layer, None),
    ],
)
def test_the_norms_are_those_of_the_real_gradients(
    kind, at_start, midway, tmp_path, monkeypatch, warned
):
    model, clip, befores, afters = build(kind), torch.nn.utils.clip_grad_norm_, [], []
    at_start and at_start(model)
    name, part = (
        ("critic", model.critic) if kind in (SAC, TD3) else ("default_policy", model.policy)
    )

    def norm():
        trained = [p for group in part.optimizer.param_groups for p in group["params"]]
        return (
            sum(p.grad.double().square().sum().item() for p in trained if p.grad is not None) ** 0.5
        )

    def measuring_clip(*arguments):
        befores.append(norm())
        clip(*arguments)

    def callback(*_):
        if midway and model.num_timesteps == 100:
            optimizer = part.optimizer
            midway(model)
            if part.optimizer is not optimizer:
                part.optimizer.register_step_pre_hook(lambda *_: afters.append(norm()))
        return True

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", measuring_clip)
    part.optimizer.register_step_pre_hook(lambda *_: afters.append(norm()))
    with attach(model, logdir=tmp_path, callbacks=default_callbacks(step_zero=False)) as run:
        model.learn(64, callback)
        model.learn(64, callback, log_interval=None, reset_num_timesteps=False)
    reported, count = run.result["rl"]["gradients"][name], {PPO: 8, A2C: 4}.get(kind, 16)
    expected = np.mean((befores or afters)[-count:]), np.mean(afters[-count:])
    means = reported["norm_before_clip_mean"], reported["norm_after_clip_mean"]
    assert means == pytest.approx(expected, rel=1e-5)
    assert warned() == []


def test_a_step_that_a_callback_takes_without_clipping_is_not_taken_as_clipped(tmp_path):
    model = build(PPO)

    def callback(*_):
        if model.num_timesteps == 70:
            model.policy.optimizer.zero_grad()
            (7 * model.policy.value_net.bias.sum()).backward()
            model.policy.optimizer.step()
        return True

    with attach(model, logdir=tmp_path, callbacks=default_callbacks(step_zero=False)) as run:
        model.learn(128, callback, log_interval=None)
    assert run.result["rl"]["gradients"]["default_policy"]["norm_after_clip_max"] == 7


@pytest.mark.parametrize("is_monitored", [True, False])
def test_wrappers_and_callbacks_keep_working_and_returns_are_raw(tmp_path, is_monitored, warned):
    ends = []
    for folder in (tmp_path / "plain", tmp_path / "watched"):
        envs = DummyVecEnv([lambda: gym.make("CartPole-v1")] * 2)
        if is_monitored:
            envs = make_vec_env("CartPole-v1", 2, monitor_dir=str(folder))
        model = build(PPO, envs := VecNormalize(VecFrameStack(envs, 2)))
        tested = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", seed=1), 2))
        evaluation = EvalCallback(tested, eval_freq=100, n_eval_episodes=2, verbose=0)
        with attach(model, logdir=folder) if folder.name == "watched" else nullcontext() as run:
            model.learn(256, [evaluation])
        logged = [
            len(file.read_text().splitlines()) for file in sorted(folder.glob("*monitor.csv"))
        ]
        ends.append((weights(model), envs.obs_rms.mean.tolist(), envs.ret_rms.var, logged))
    assert ends[0] == ends[1]
    rl = run.result["rl"]
    for episodes in (rl["sampling"], rl["step_zero"]["random"], rl["step_zero"]["untrained"]):
        assert episodes["return_mean"] == episodes["length_mean"] > 10
    assert rl["evaluation"]["return_mean"] == evaluation.last_mean_reward
    assert warned() == []


@pytest.mark.parametrize("key", ["episode", "statistics"])
def test_episodes_count_whichever_key_gymnasium_records_them_under(tmp_path, key):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), stats_key=key)
    with attach(model := build(PPO, DummyVecEnv([lambda: env])), logdir=tmp_path) as run:
        model.learn(128)
    sampling = run.result["rl"]["sampling"]
    assert sampling["episodes"] == env.episode_count > 0
    assert sampling["return_mean"] == pytest.approx(np.mean(env.return_queue))


class Lives(gym.Wrapper):
    """Ends an episode for the learner every five steps, as Atari's wrappers do for each life."""

    is_over, steps = True, 0

    def reset(self, **options):
        if self.is_over:
            self.last = self.env.reset(**options)[0]
        return self.last, {}

    def step(self, action):
        self.last, _, terminated, truncated, info = self.env.step(action)
        self.is_over, self.steps = terminated or truncated, self.steps + 1
        return self.last, 0.0, self.is_over or self.steps % 5 == 0, False, info


def test_the_monitors_episodes_count_and_dict_observations_work(tmp_path, warned):
    env = Lives(Monitor(gym.make("CartPole-v1")))
    space = gym.spaces.Dict(state=env.observation_space)
    env = gym.wrappers.TransformObservation(env, lambda obs: {"state": obs}, space)
    with attach(model := build(PPO, env, "MultiInputPolicy"), logdir=tmp_path) as run:
        model.learn(128)
    rl = run.result["rl"]
    assert min(rl["sampling"]["return_min"], rl["step_zero"]["random"]["return_min"]) >= 8
    assert warned() == []


def doubled(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def unpicklable(env):
    env.unwrapped.lock = threading.Lock()
    return env


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", [doubled, unpicklable])
def test_environments_in_subprocesses_are_copied_if_they_can_be(tmp_path, wrapper, warned):
    envs = SubprocVecEnv([lambda: wrapper(gym.make("CartPole-v1"))], "fork")
    with closing(envs), attach(model := build(PPO, envs), logdir=tmp_path) as run:
        model.learn(128)
    assert run.result["config"]["env"] == "CartPole-v1"
    if wrapper is doubled:
        random = run.result["rl"]["step_zero"]["random"]
        assert (random["return_mean"], warned()) == (2 * random["length_mean"], [])
    else:
        assert ["Give attach an env=" in text for text in warned()] == [True]


def test_the_axis_goes_on_over_several_calls_and_over_a_load(tmp_path, warned):
    with attach(model := build(PPO), logdir=tmp_path):
        model.learn(128, callback=lambda *_: True, reset_num_timesteps=False)
        model.save(tmp_path / "model")
        model.learn(128)
    assert Run(tmp_path).steps("sampling/return_mean") == [0, 64, 128, 192, 256]
    with attach(model := PPO.load(tmp_path / "model", model.env), logdir=tmp_path) as run:
        model.learn(64, reset_num_timesteps=False)
    assert Run(tmp_path).steps("sampling/return_mean") == [0, 64, 128, 192]
    assert (run.result["training_iteration"], "step_zero" in run.result["rl"]) == (3, True)
    assert warned() == []


def faulty(kind, **fault):
    return Faulty({"id": task(kind), **fault})


def blame(model, folder):
    callbacks = default_callbacks(step_zero=False)
    # A NaN crashes the model, as it would without us.
    with attach(model, logdir=folder, callbacks=callbacks), suppress(ValueError):
        model.learn(640)
    return explain(folder)[0]


@pytest.mark.parametrize("reward", [math.nan, 1e30])
@pytest.mark.parametrize("kind", ALGORITHMS)
def test_a_bad_reward_is_blamed(tmp_path, kind, reward):
    finding = blame(build(kind, faulty(kind, at=70, reward=reward)), tmp_path)
    assert (finding.kind, finding.name) == ("input", "rewards")
    if kind in (PPO, A2C):
        assert finding.source == {"environment": 0, "step": 70}
    again = replay(tmp_path, allow_pickle=True)
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)


@pytest.mark.parametrize("wrap", [lambda envs: envs, VecNormalize])
def test_a_bad_reward_is_traced_to_its_environment(tmp_path, wrap):
    envs = DummyVecEnv(
        [lambda at=at: faulty(PPO, at=at, reward=math.nan) for at in (None, 9, None)]
    )
    assert blame(build(PPO, wrap(envs)), tmp_path).source == {"environment": 1, "step": 9}


@pytest.mark.parametrize("at", [10, 70])
@pytest.mark.parametrize("kind", ALGORITHMS)
def test_a_nan_observation_is_blamed(tmp_path, kind, at):
    finding = blame(build(kind, faulty(kind, at=at, sees=math.nan)), tmp_path)
    assert (finding.kind, finding.name.removeprefix("new_")) == ("input", "obs")
    # TD3 answers with a NaN action, which spoils each entry of the observations that follow.
    assert "entry 2" in finding.text or (kind, at) == (TD3, 70)


def test_a_nan_final_observation_is_blamed_and_not_the_reward_that_it_spoils(tmp_path):
    finding = blame(build(PPO, faulty(PPO, at=70, sees=math.nan, ends=True)), tmp_path)
    assert (finding.name, finding.source) == ("new_obs", {"environment": 0, "step": 70})


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_a_learning_rate_of_1000_is_blamed(tmp_path, kind):
    assert blame(build(kind, learning_rate=1000), tmp_path).kind == "learning_rate"


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_a_layer_with_an_infinite_slope_is_blamed(tmp_path, kind):
    model = build(kind)
    name, layer = next(x for x in model.policy.named_modules() if type(x[1]) is torch.nn.Linear)
    layer.__class__ = InfiniteSlope
    finding = blame(model, tmp_path)
    assert (finding.kind, finding.name) == ("layer", name)


def test_a_collapsing_log_standard_deviation_is_blamed(tmp_path):
    model = build(PPO, gym.make("Pendulum-v1"), ent_coef=-1e5, learning_rate=0.2)
    assert blame(model, tmp_path).kind == "log_std"


@pytest.mark.parametrize("action", ["skip", "stop"])
@pytest.mark.parametrize("kind", [PPO, DQN, SAC])
def test_a_rule_keeps_a_nan_out_of_the_weights(tmp_path, kind, action):
    model = build(kind, faulty(kind, at=70, reward=math.nan))
    rules = [Rule("bad", lambda update: update.non_finite, action)]
    with attach(model, logdir=tmp_path, callbacks=default_callbacks(rules=rules)) as run:
        model.learn(640)
    assert all(value.isfinite().all() for value in model.policy.state_dict().values())
    assert run.result["rl"]["health"]["skipped_updates"] > 0
    assert (model.num_timesteps < 640) == run.result.get("done", False) == (action == "stop")


def test_runs_on_other_environments_or_with_other_settings_are_told_apart(tmp_path):
    models = [build(PPO), build(PPO, clip_range=0.1), build(PPO, gym.make("Acrobot-v1"))]
    for number, model in enumerate(models):
        with attach(
            model, logdir=tmp_path / str(number), callbacks=default_callbacks(step_zero=False)
        ):
            model.learn(64)
    assert set(load_runs(tmp_path)["group"]) == {
        f"clip_range={clip}, env={env}"
        for clip, env in ((0.2, "CartPole-v1"), (0.1, "CartPole-v1"), (0.2, "Acrobot-v1"))
    }


def test_advice_names_its_own_settings(tmp_path, warned):
    with attach(model := build(PPO, learning_rate=0.5), logdir=tmp_path):
        model.learn(256)
    assert "Lower learning_rate" in "".join(warned())


def test_under_tune_results_reach_the_stop_and_the_loggers(cluster, tmp_path):
    for trial in sb3_tune.sweep(2048, str(tmp_path)):
        assert trial.error is None
        assert Run(trial.path).steps("sampling/return_mean") == [0, 1024, 2048]
