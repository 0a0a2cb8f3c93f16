"""A PPO loop in plain PyTorch, watched and audited. The same function runs in four ways:

python examples/pytorch_loop.py
torchrun --nproc-per-node 2 examples/pytorch_loop.py
python examples/pytorch_loop.py --ray-train
python examples/pytorch_loop.py --tune         # A sweep, which ASHA prunes by our metric.
"""

import sys

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical

from rl_metrics_plugin import attach

ENVS, STEPS, GAMMA, LAMBDA = 8, 128, 0.99, 0.95
COLUMNS = (
    "obs",
    "actions",
    "logp",
    "values",
    "new_obs",
    "rewards",
    "terminateds",
    "truncateds",
    "is_step",
)


class Agent(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, actions))
        self.value = nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, obs):
        return Categorical(logits=self.policy(obs)), self.value(obs)[..., 0]

    def act(self, obs):
        return self(torch.as_tensor(obs))[0].sample()


@torch.no_grad()
def collect(agent, envs, obs, has_ended):
    """Return a batch, the returns of the episodes that ended in it, and where to go on from."""
    rows, returns = [], []
    for _ in range(STEPS):
        policy, value = agent(torch.as_tensor(obs))
        action = policy.sample()
        new_obs, reward, terminated, truncated, info = envs.step(action.numpy())
        # The step after an episode's end only resets, and is no step of any episode.
        outcome = new_obs, reward, terminated, truncated, ~has_ended
        rows.append((obs, action, policy.log_prob(action), value, *outcome))
        returns += list(info["episode"]["r"][info["_episode"]]) if "episode" in info else []
        obs = new_obs
        has_ended = terminated | truncated
    columns = (torch.as_tensor(np.stack(column)) for column in zip(*rows, strict=True))
    batch = dict(zip(COLUMNS, columns, strict=True))
    batch["advantages"] = advantages_of(batch, next_values=agent(batch["new_obs"])[1])
    batch["value_targets"] = batch["advantages"] + batch["values"]
    is_step = batch.pop("is_step")
    return {name: column[is_step] for name, column in batch.items()}, returns, obs, has_ended


def advantages_of(batch, next_values):
    """A termination stops the bootstrap. Either kind of end cuts the sum over steps."""
    errors = batch["rewards"] + GAMMA * ~batch["terminateds"] * next_values - batch["values"]
    goes_on = ~(batch["terminateds"] | batch["truncateds"])
    advantages = torch.zeros_like(next_values)
    advantage = 0
    for t in reversed(range(STEPS)):
        advantage = errors[t] + GAMMA * LAMBDA * goes_on[t] * advantage
        advantages[t] = advantage
    return advantages


def ppo_loss(agent, batch):
    policy, value = agent(batch["obs"])
    new_logp = policy.log_prob(batch["actions"])
    log_ratio = new_logp - batch["logp"]
    ratio = log_ratio.exp()
    advantages = batch["advantages"]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    stats = {
        "policy_loss": -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean(),
        "value_loss": (value - batch["value_targets"]).square().mean(),
        "entropy": policy.entropy().mean(),
        "kl": (ratio - 1 - log_ratio).mean(),
    }
    loss = stats["policy_loss"] + 0.5 * stats["value_loss"] - 0.01 * stats["entropy"]
    return loss, stats, new_logp


def train(config, logdir=None):
    group = dist.group.WORLD if dist.is_initialized() else None
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if group else (0, 1)
    torch.manual_seed(rank)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec(config["env"], ENVS, "sync"))
    agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.n)
    model = nn.parallel.DistributedDataParallel(agent) if group else agent
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    steps_per_batch = ranks * ENVS * STEPS

    step_zero = {"env": config["env"], "act": agent.act}
    with attach(
        model, optimizer=optimizer, logdir=logdir, group=group, loss_fn=ppo_loss, **step_zero
    ) as run:
        envs = run.watch_env(envs)
        obs, _ = envs.reset(seed=rank * ENVS)
        has_ended = np.zeros(ENVS, bool)
        for step in range(steps_per_batch, config["steps"] + 1, steps_per_batch):
            batch, returns, obs, has_ended = collect(agent, envs, obs, has_ended)
            epochs = [torch.randperm(len(batch["obs"])) for _ in range(4)]
            for rows in torch.cat(epochs).tensor_split(16):
                minibatch = {name: column[rows] for name, column in batch.items()}
                loss, stats, new_logp = ppo_loss(model, minibatch)
                run.observe(loss, {**minibatch, "new_logp": new_logp})
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 10)
                optimizer.step()
            result = run.report(step=step, returns=returns, **stats)
            if logdir and rank == 0:
                print(f"step {step:,}: return {result['rl']['sampling']['return_mean']:.1f}")


def train_with_ray(config, storage_path=None):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    return TorchTrainer(
        lambda config: train(config),  # Ray Train takes a function of one argument.
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=RunConfig(storage_path=storage_path),
    ).fit()


def sweep(steps=40_000, storage_path=None):
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler

    from rl_metrics_plugin import default_callbacks

    space = {"env": "CartPole-v1", "steps": steps, "lr": tune.grid_search([3e-3, 1e-5])}
    asha = ASHAScheduler(grace_period=10, reduction_factor=2)
    return tune.Tuner(
        train,
        param_space=space,
        tune_config=tune.TuneConfig(metric="rl/sampling/return_mean", mode="max", scheduler=asha),
        run_config=tune.RunConfig(callbacks=default_callbacks(), storage_path=storage_path),
    ).fit()


if __name__ == "__main__":
    settings = {"env": "CartPole-v1", "steps": 40_000, "lr": 3e-3}
    if "--tune" in sys.argv or "--ray-train" in sys.argv:
        from local_only import keep_ray_local

        keep_ray_local()
        folder = sweep().experiment_path if "--tune" in sys.argv else train_with_ray(settings).path
        print("tensorboard --logdir", folder)
    else:
        if dist.is_torchelastic_launched():
            dist.init_process_group("gloo")
        train(settings, logdir="runs/pytorch_loop")
