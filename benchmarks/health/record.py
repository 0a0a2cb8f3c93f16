"""Trains the runs whose recordings are missing: `python -m benchmarks.health.record [WORD ...]`.

Given words, it trains only the runs whose names hold one of them.
"""

import functools
import gzip
import json
import math
import sys
import tempfile
from typing import Any

import ray
import torch
from ray import tune
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

import rl_metrics_plugin as plugin

from .cases import FAULTS, SPLITS, Case
from .replay import file_of
from .tasks import make

BUDGET = 150_000
BUDGETS = {"rllib_ppo": 80_000, "rllib_old_ppo": 80_000, "rllib_dqn": 12_000, "rllib_sac": 6_000}
_NET = {"fcnet_hiddens": [64, 64], "vf_share_layers": False}


def _bundled(kind: Any, case: Case, env: str, settings: dict[str, Any]) -> Any:
    if case.fault == "huge_observations":
        settings["observation_filter"] = "NoFilter"
    return kind(config={"env": env, "num_workers": 0, "seed": 0, **settings})


def _built(config: Any, env: str, envs: int) -> Any:
    config.environment(env).env_runners(num_env_runners=0, num_envs_per_env_runner=envs)
    return config.reporting(min_time_s_per_iteration=0).debugging(seed=0).build_algo()


def _ppo(is_new: bool, case: Case, env: str, settings: dict[str, Any]) -> Any:
    config = PPOConfig().training(lr=1e-3, train_batch_size=4000, minibatch_size=250, num_epochs=5)
    config.api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
    config.training(lambda_=0.95, vf_clip_param=10 if case.fault == "huge_rewards" else 1e6)
    config.rl_module(model_config=_NET) if is_new else config.training(model=_NET)
    return _built(config.training(**settings), env, 16)


def _dqn(case: Case, env: str, settings: dict[str, Any]) -> Any:
    config = DQNConfig().training(lr=1e-3, target_network_update_freq=100)
    config.training(epsilon=[[0, 1.0], [4000, 0.05]])
    config.reporting(min_sample_timesteps_per_iteration=400, metrics_num_episodes_for_smoothing=20)
    net = {"fcnet_hiddens": [64], "fcnet_activation": "relu", "head_fcnet_hiddens": [64]}
    return _built(config.rl_module(model_config=net), env, 4)


def _sac(case: Case, env: str, settings: dict[str, Any]) -> Any:
    rates = dict.fromkeys(("actor_lr", "critic_lr", "alpha_lr"), 3e-3)
    config = SACConfig().training(**rates, train_batch_size_per_learner=64, gamma=0.95, tau=0.03)
    config.training(num_steps_sampled_before_learning_starts=800)
    config.reporting(min_sample_timesteps_per_iteration=400, metrics_num_episodes_for_smoothing=8)
    net = {"fcnet_hiddens": [128, 128], "fcnet_activation": "relu"}
    return _built(config.rl_module(model_config=net), env, 4)


TRAINERS = {
    "appo": functools.partial(_bundled, plugin.APPO),
    "impala": functools.partial(_bundled, plugin.IMPALA),
    "rllib_ppo": functools.partial(_ppo, True),
    "rllib_old_ppo": functools.partial(_ppo, False),
    "rllib_dqn": _dqn,
    "rllib_sac": _sac,
}


def build(case: Case) -> Any:
    settings = FAULTS[case.fault].settings if case.fault else {}
    fault = case.fault if settings is None else None
    if case.trainer == "rllib_ppo" and case.task in ("FrozenLake-v1", "Blackjack-v1", "Taxi-v3"):
        fault = fault or "flattened"  # That API stack takes only vectors.
    tune.register_env(case.name, functools.partial(make, case.task, fault))
    return TRAINERS[case.trainer](case, case.name, dict(settings or {}))


def _compact(value: Any) -> Any:
    """Keep five digits of each number, and of a layer only its update ratio."""
    if isinstance(value, dict):
        if "update_ratio" in value:
            value = {"update_ratio": value["update_ratio"]}
        return {key: _compact(each) for key, each in value.items()}
    return value if isinstance(value, int) or not math.isfinite(value) else float(f"{value:.5g}")


@ray.remote(num_cpus=1)
def record(case: Case) -> str:
    torch.set_num_threads(1)
    trainer, results = build(case), []
    callbacks = [plugin.StepZero(), plugin.GradientSnapshots(), plugin.DebugHooks()]
    callbacks += [plugin.HealthChecks(), plugin.Plasticity(interval=1)]
    if not case.causes and case.trainer != "rllib_old_ppo":
        callbacks.append(plugin.Rollback())  # To show that it never acts on a sound run.
    with (
        tempfile.TemporaryDirectory() as folder,
        plugin.attach(trainer, logdir=folder, callbacks=callbacks),
    ):
        while not results or results[-1]["rl"]["step"] < BUDGETS.get(case.trainer, BUDGET):
            result = trainer.train()
            for name in ("checks", "not_checked"):  # The replay makes its own.
                result["rl"]["health"].pop(name, None)
            results.append({"rl": _compact(result["rl"])})
    trainer.stop()
    plain = {k: v for k, v in result["config"].items() if isinstance(v, str | int | float)}
    text = json.dumps({"config": plain, "results": results})
    file_of(case).write_bytes(gzip.compress(text.encode(), mtime=0))
    return case.name


def main(words: list[str]) -> None:
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    cases = [case for split in SPLITS.values() for case in split if not file_of(case).exists()]
    for run in [record.remote(case) for case in cases if any(w in case.name for w in words)]:
        try:
            print(ray.get(run), flush=True)
        except ray.exceptions.RayTaskError as error:
            print(error, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [""])
