"""The runs that `record_format_2.py` has stored. The files name the classes of this module."""

import math

import gymnasium as gym
import numpy as np
import torch

import rl_metrics_plugin as plugin
from tests.released.cases import SMALL, Linear, Poisoned, TwoAgents

LSTM = {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4}
MINIBATCHES = {**SMALL, "minibatch_size": 8, "num_epochs": 2}
TRAINERS = {
    "minibatches": ("APPO", {**MINIBATCHES, "env": "Pendulum-v1"}),
    "lstm": ("APPO", {**MINIBATCHES, "minibatch_size": 16, "model": LSTM}),
    "two_policies": ("APPO", {**SMALL, "env": TwoAgents, "policies": ["left", "right"]}),
    "custom_model": ("IMPALA", {**SMALL, "model": {"custom_model": Linear}}),
    "rmsprop": ("IMPALA", {**SMALL, "opt_type": "rmsprop"}),
}
# Each trial takes both CPUs of the machine that recorded it, so the trials ran in turn.
SWEEP = """\
sweep:
  env: CartPole-v1
  run: APPO
  stop: {training_iteration: 16}
  config:
    num_workers: 0
    num_cpus_for_main_process: 2
    min_sample_timesteps_per_iteration: 2000
    model: {fcnet_hiddens: [8]}
    seed: {grid_search: [0, 1, 2]}
"""


def bundled(name):
    algorithm, config = TRAINERS[name]
    return getattr(plugin, algorithm)(config=dict(config))


def actions(name, checkpoint, policy_id):
    """What a policy does, exploring, on a fixed sequence of observations."""
    custom_model = TRAINERS[name][1]["model"].get("custom_model")
    policy = plugin.load_policy(checkpoint, policy_id=policy_id, seed=0, custom_model=custom_model)
    observations = np.random.default_rng(0).normal(size=(20, *policy.observation_space.shape))
    return [np.ravel(policy.act(each, explore=True)).tolist()[0] for each in observations]


def blow_up_bundled(logdir):
    trainer = plugin.APPO(config={**MINIBATCHES, "env": Poisoned})
    with plugin.attach(trainer, logdir=logdir, callbacks=[plugin.DebugHooks()]):
        while not trainer.train()["rl"]["health"]["non_finite_updates"]:
            pass


def blow_up_custom_model(logdir):
    trainer = plugin.IMPALA(config={**TRAINERS["custom_model"][1], "env": Poisoned})
    with plugin.attach(trainer, logdir=logdir, callbacks=[plugin.DebugHooks()]):
        while not trainer.train()["rl"]["health"]["non_finite_updates"]:
            pass


def blow_up_sb3(logdir):
    from stable_baselines3 import PPO

    sizes = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}}
    model = PPO("MlpPolicy", Poisoned({}), seed=0, **sizes)
    with plugin.attach(model, logdir=logdir, env=lambda: gym.make("CartPole-v1")):
        model.learn(64)


def blow_up_own_loop(logdir):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with plugin.attach(model, optimizer=optimizer, logdir=logdir) as run:
        for iteration in range(1, 4):
            batch = {"obs": torch.randn(8, 4), "rewards": torch.ones(8)}
            if iteration == 3:
                batch["rewards"][5] = math.nan
            loss = (model(batch["obs"])[:, 0] - batch["rewards"]).square().mean()
            run.observe(loss, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.report(8 * iteration, returns=[float(iteration)], lengths=[8])


BLOW_UPS = {
    "minibatches": blow_up_bundled,
    "custom_model": blow_up_custom_model,
    "sb3": blow_up_sb3,
    "own_loop": blow_up_own_loop,
}
