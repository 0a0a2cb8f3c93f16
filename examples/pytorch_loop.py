"""A PPO loop in plain PyTorch, watched with two calls. The same function runs in four ways:

python examples/pytorch_loop.py
torchrun --nproc-per-node 2 examples/pytorch_loop.py
python examples/pytorch_loop.py --ray-train
python examples/pytorch_loop.py --tune         # A sweep, which ASHA prunes by our metric.
"""

import sys

import gymnasium as gym
import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Categorical

from rl_metrics_plugin import attach

ENVS, STEPS, GAMMA, LAMBDA = 8, 128, 0.99, 0.95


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
def collect(agent, envs, obs):
    """Return a batch, the returns of the episodes that ended in it, and the last observation."""
    rows, returns = [], []
    for _ in range(STEPS):
        policy, value = agent(obs := torch.as_tensor(obs))
        action = policy.sample()
        new_obs, reward, terminated, truncated, info = envs.step(action.numpy())
        ended = torch.as_tensor(terminated | truncated)
        rows.append((obs, action, policy.log_prob(action), value, torch.tensor(reward), ended))
        returns += list(info["episode"]["r"][info["_episode"]]) if "episode" in info else []
        obs = new_obs
    observations, actions, logp, values, rewards, ended = map(torch.stack, zip(*rows, strict=True))
    advantages, advantage, next_value = torch.zeros_like(values), 0, agent(torch.as_tensor(obs))[1]
    for t in reversed(range(STEPS)):
        discount = GAMMA * ~ended[t]
        delta = rewards[t] + discount * next_value - values[t]
        advantages[t] = advantage = delta + discount * LAMBDA * advantage
        next_value = values[t]
    batch = {"obs": observations, "actions": actions, "logp": logp, "rewards": rewards}
    batch |= {"advantages": advantages, "value_targets": advantages + values}
    return {name: column.flatten(0, 1) for name, column in batch.items()}, returns, obs


def ppo_loss(agent, batch):
    policy, value = agent(batch["obs"])
    log_ratio = policy.log_prob(batch["actions"]) - batch["logp"]
    ratio, advantages = log_ratio.exp(), batch["advantages"]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    stats = {
        "policy_loss": -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean(),
        "value_loss": (value - batch["value_targets"]).square().mean(),
        "entropy": policy.entropy().mean(),
        "kl": (ratio - 1 - log_ratio).mean(),
    }
    return stats["policy_loss"] + 0.5 * stats["value_loss"] - 0.01 * stats["entropy"], stats


def train(config, logdir=None):
    group = dist.group.WORLD if dist.is_initialized() else None
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if group else (0, 1)
    torch.manual_seed(rank)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec(config["env"], ENVS, "sync"))
    agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.n)
    model = nn.parallel.DistributedDataParallel(agent) if group else agent
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    obs, _ = envs.reset(seed=rank * ENVS)
    steps_per_batch = ranks * ENVS * STEPS

    step_zero = {"env": config["env"], "act": agent.act}
    with attach(
        model, optimizer=optimizer, logdir=logdir, group=group, loss_fn=ppo_loss, **step_zero
    ) as run:
        for step in range(steps_per_batch, config["steps"] + 1, steps_per_batch):
            batch, returns, obs = collect(agent, envs, obs)
            for rows in torch.cat([torch.randperm(ENVS * STEPS) for _ in range(4)]).split(256):
                minibatch = {name: column[rows] for name, column in batch.items()}
                loss, stats = ppo_loss(model, minibatch)
                run.observe(loss, minibatch)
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
