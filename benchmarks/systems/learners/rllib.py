"""RLlib's PPO, on the new API stack, with standardized observations."""

import math
import statistics
from collections import deque

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter

from ..task import arguments, report


def main() -> None:
    env, seed, settings = arguments()
    config = PPOConfig().environment(env).debugging(seed=seed)
    config.env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())
    config.rl_module(model_config=settings.pop("model_config"))
    config.update_from_dict(settings)
    torch.set_num_threads(1)
    ray.init(num_cpus=3, include_dashboard=False)
    algorithm = config.build_algo()
    returns: deque[float] = deque(maxlen=100)  # RLlib's own mean covers only one iteration.
    while True:
        sampling = algorithm.train()["env_runners"]
        if episodes := int(sampling.get("num_episodes", 0)):
            returns += [sampling["episode_return_mean"]] * episodes
        steps = float(sampling["num_env_steps_sampled_lifetime"])
        report(steps, statistics.fmean(returns or [math.nan]))


if __name__ == "__main__":
    main()
