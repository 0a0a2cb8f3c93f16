"""RLlib's IMPALA or APPO, on the new API stack, with the learner in the trainer's process."""

import math

import ray
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn

from .task import TASKS, arguments, report


class AtariModule(TorchRLModule, ValueFunctionAPI):
    """RLlib's default nets take neither uint8 nor channels first."""

    def setup(self):
        self.torso = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        )
        self.policy, self.value = nn.Linear(512, self.action_space.n), nn.Linear(512, 1)

    def features(self, batch):
        """With the channels last in memory, as in RLlib's default net and in ours."""
        images = torch.stack(batch["obs"].unbind(1), -1).permute(0, 3, 1, 2)
        return self.torso(images.float().div_(255))

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.policy(self.features(batch))}

    def _forward_train(self, batch, **kwargs):
        features = self.features(batch)
        return {"action_dist_inputs": self.policy(features), "embeddings": features}

    def compute_values(self, batch, embeddings=None):
        features = self.features(batch) if embeddings is None else embeddings
        return self.value(features).squeeze(-1)


def main() -> None:
    name, seed, settings = arguments()
    task = TASKS[name]
    config = {"IMPALA": IMPALAConfig, "APPO": APPOConfig}[settings.pop("algorithm")]()
    trained = [0.0]

    class CountingLearner(config.get_default_learner_class()):
        """RLlib's own count includes padding, and its queue drops batches that were sampled."""

        def compute_loss_for_module(self, *, batch, **kwargs):
            trained[0] += float(batch["loss_mask"].sum())
            return super().compute_loss_for_module(batch=batch, **kwargs)

    config.environment(f"ale_py:{task.env}" if task.is_atari else task.env)
    config.env_runners(
        rollout_fragment_length=task.fragment_length,
        gym_env_vectorize_mode="vector_entry_point" if task.is_vector else "sync",
    )
    config.learners(num_learners=0, learner_class=CountingLearner)
    config.training(train_batch_size_per_learner=task.batch_size)
    config.reporting(min_time_s_per_iteration=1).debugging(seed=seed)
    if task.is_atari:
        config.rl_module(rl_module_spec=RLModuleSpec(AtariModule))
    else:
        config.rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
    if isinstance(config, APPOConfig):
        config.training(circular_buffer_iterations_per_batch=1)
    config.update_from_dict(settings)

    torch.set_num_threads(1)
    ray.init(num_cpus=3, include_dashboard=False)
    algorithm = config.build_algo()
    while True:
        sampling = algorithm.train().get("env_runners", {})
        report(trained[0], sampling.get("episode_return_mean", math.nan))


if __name__ == "__main__":
    main()
