"""What each part of the trainer costs on one device: `python -m benchmarks.gpu [cuda | cpu]`.

It needs no Ray and no emulator: the observations are noise of Pong's shape. Each table compares
ways that take turns within one run. With two GPUs and Ray it also trains on two towers.
"""

import importlib.util
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.run.options import default_options
from rl_metrics_plugin.trainer.config import APPOConfig, Config
from rl_metrics_plugin.trainer.defaults import parse_config
from rl_metrics_plugin.trainer.envs.source import env_source
from rl_metrics_plugin.trainer.learning.collectives import Collectives
from rl_metrics_plugin.trainer.learning.tower import Tower, TowerSpec
from rl_metrics_plugin.trainer.models import networks
from rl_metrics_plugin.trainer.models.model import has_fast_bfloat16
from rl_metrics_plugin.trainer.models.policy_mapping import find_policies
from rl_metrics_plugin.trainer.sampling.batches import FragmentSlice
from rl_metrics_plugin.trainer.sampling.sampler import Sampler, SamplerSpec
from rl_metrics_plugin.updates.dumps.store import DumpStore
from rl_metrics_plugin.updates.gradients import LayerSnapshot
from rl_metrics_plugin.updates.watcher import LearnerSetup, UpdateWatcher

POLICY, ROUNDS = "default_policy", 9


class Frames(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        self.frames = np.stack([self.observation_space.sample() for _ in range(8)])
        return self.frames[0], {}

    def step(self, action):
        return self.frames[action], float(action == 0), False, False, {}


def like_pong():
    return gym.wrappers.FrameStackObservation(Frames(), 4)


class Rig:
    """A tower that trains on the same batch again and again, and the sampler that has made it."""

    def __init__(
        self, device: torch.device, columns: int, length: int, kind=Config, **settings
    ) -> None:
        sizes = {"rollout_fragment_length": length, "train_batch_size": columns * length}
        self.config = config = parse_config(kind, {"lr": 1e-5, **sizes, **settings})
        env, models, trained = find_policies(config, env_source(config))
        self.tower = Tower(TowerSpec.of(models, config, 0), Collectives(device), lambda data: data)
        acting = str(device), config.precision, True
        self.sampler = Sampler(
            SamplerSpec(
                env, models, trained, columns, length, False, dict.fromkeys(trained, 0.99), *acting
            ),
            0,
        )
        self.sampler.reset(seed=0)
        sample, fragments = self.sampler.sample(self.tower.weights())
        self.batch = [FragmentSlice(fragments, sample.sequence_steps[POLICY])]

    def watched(self) -> "Rig":
        options = default_options()
        dumps = DumpStore(StoragePath.of(tempfile.gettempdir()), max_dumps=1, max_dump_bytes=0)
        setup = LearnerSetup("", dumps, options.diagnostics, options.rules, options.limits)
        self.tower.set_watcher(UpdateWatcher(setup, debugger=None))
        return self

    def update(self) -> None:
        """Train on the batch for all of its epochs."""
        self.tower.load(0, POLICY, self.batch)
        for _ in range(self.config.num_epochs):
            stats = self.tower.train_epoch(0, 0)
        stats[-1].read()

    def act(self) -> None:
        self.sampler.sample(None)


def race(title: str, ways: dict, device: torch.device) -> None:
    times = {name: [] for name in ways}
    for _ in range(ROUNDS + 1):
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    print(f"\n| {title} | ms | of the first row |\n| --- | --- | --- |")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds * 1000:,.1f} | {seconds / next(iter(medians.values())):.2f} |")


def looped(cell, inputs, first, state):
    both, rows = state.chunk(2, -1), []
    for x, begins in zip(inputs, first[..., None], strict=True):
        both = cell(x, [part.masked_fill(begins, 0) for part in both])
        rows.append(both[0])
    return torch.stack(rows)


def pixels(device: torch.device) -> None:
    columns = 128 if device.type == "cuda" else 16
    names = ["float32", *["bfloat16"] * has_fast_bfloat16(device)]
    rigs = {name: Rig(device, columns, 16, env=like_pong, precision=name) for name in names}
    updates = {name: rig.update for name, rig in rigs.items()}
    updates["float32, watched"] = (
        Rig(device, columns, 16, env=like_pong, precision="float32").watched().update
    )
    race(f"an update on {columns * 16} stacks of frames", updates, device)
    race("acting on as many", {name: rig.act for name, rig in rigs.items()}, device)


def plain_ppo(device: torch.device, config: Config) -> Callable[[], None]:
    """Return a batch's updates as a short PPO script makes them, with no targets or statistics."""

    def net(outputs: int) -> nn.Module:
        layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
        return nn.Sequential(*layers).to(device)

    actor, critic = net(2), net(1)
    weights = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(weights, 1e-5, fused=True)
    steps = config.train_batch_size
    observations = torch.randn(steps, 4, device=device)
    actions = torch.randint(2, (steps,), device=device)
    old_logp, advantages, returns = -torch.rand(3, steps, device=device)

    def update(rows: torch.Tensor) -> None:
        policy = torch.distributions.Categorical(
            logits=actor(observations[rows]), validate_args=False
        )
        ratio = (policy.log_prob(actions[rows]) - old_logp[rows]).exp()
        gain = torch.minimum(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
        errors = critic(observations[rows])[:, 0] - returns[rows]
        loss = (0.25 * errors.square() - gain - 0.01 * policy.entropy()).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 40)
        optimizer.step()

    def train() -> None:
        for _ in range(config.num_epochs):
            for rows in torch.randperm(steps, device=device).split(config.minibatch_size):
                update(rows)

    return train


def default_appo(device: torch.device) -> None:
    config = parse_config(
        APPOConfig, {"env": "CartPole-v1", "num_gpus": int(device.type == "cuda")}
    )
    sizes = config.num_envs_per_worker, config.rollout_fragment_length
    settings = {"env": config.env, "lr": None, "minibatch_size": config.minibatch_size}
    ways = {
        "a plain eager PPO loop": plain_ppo(device, config),
        "default APPO, with its targets and statistics": Rig(
            device, *sizes, APPOConfig, **settings
        ).update,
        "default APPO, watched": Rig(device, *sizes, APPOConfig, **settings).watched().update,
    }
    updates = config.num_epochs * config.train_batch_size // config.minibatch_size
    race(f"{updates} updates of {config.minibatch_size} steps", ways, device)


def recurrence(device: torch.device) -> None:
    rig = Rig(device, 16, 32, env="CartPole-v1", model={"use_lstm": True})
    ways = {
        "a loop over the cell": mock.patch.object(networks, "over_episodes", looped)(rig.update)
    }
    race(
        "an LSTM update on 512 steps of CartPole", {**ways, "the fused kernel": rig.update}, device
    )


def snapshot(device: torch.device) -> None:
    model = {"fcnet_hiddens": [3200] * 3, "vf_share_layers": True}
    rig = Rig(device, 8, 32, env="CartPole-v1", model=model)
    weights = rig.tower.learners[POLICY].weights

    @torch.no_grad()
    def take() -> int:
        taken = LayerSnapshot(weights, {name: each.grad for name, each in weights.items()})
        held = sum(each.nbytes for each in taken._before)
        taken.after_optimizer_step()
        taken.read()
        return held

    size = sum(each.numel() for each in weights.values())
    race(
        f"{size / 1e6:.0f}M weights",
        {"an update on 256 steps": rig.update, "a layer snapshot": take},
        device,
    )
    print(f"\nThe snapshot holds {take() / (16 * size):.1%} of the learner's memory.")


def two_towers() -> None:
    from rl_metrics_plugin import IMPALA

    print("\n| towers | trained steps/s |\n| --- | --- |")
    for count in (1, 2):
        config = {"env": like_pong, "num_gpus": count, "num_workers": 4, "train_batch_size": 4096}
        trainer = IMPALA(config={**config, "min_time_s_per_iteration": 15})
        speeds = [trainer.train()["rl"]["throughput"]["trained_steps_per_s"] for _ in range(2)]
        trainer.stop()
        print(f"| {count} | {speeds[-1]:,.0f} |")


def main(name: str = "cuda") -> None:
    if name == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. For the same tables on the CPU, pass `cpu`.")
    torch.set_num_threads(1)
    device = torch.device(name)
    print(torch.cuda.get_device_name() if name == "cuda" else "One CPU core", torch.__version__)
    for part in (default_appo, pixels, recurrence, snapshot):
        part(device)
    if name == "cuda" and torch.cuda.device_count() > 1 and importlib.util.find_spec("ray"):
        two_towers()


if __name__ == "__main__":
    main(*sys.argv[1:])
