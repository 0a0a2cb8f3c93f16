"""A PPO loop and a DQN loop, each with switches for right variations and for bugs."""

import copy
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

from rl_metrics_plugin import attach

COPIES, LENGTH, GAMMA, LAMBDA = 4, 48, 0.97, 0.9
TIME_LIMIT = 20  # A random policy reaches it in about half of its episodes.


def network(outputs, *extra):
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), *extra, nn.Linear(16, outputs))


def findings_in(folder):
    events = map(json.loads, Path(folder, "events.jsonl").read_text().splitlines())
    return [event for event in events if event["kind"] == "finding"]


def collect(agent, envs, state, has):
    """Return [time, copy] columns. `is_real` is false in a step that only resets."""
    rows = []
    for _ in range(LENGTH):
        obs = torch.as_tensor(state["obs"])
        policy = policy_of(agent, obs, has - {"other temperature"})
        action = policy.sample()
        new_obs, reward, terminated, truncated, info = envs.step(action.numpy())
        final = new_obs.copy()
        if "same step" in has and "reset observation" not in has:
            for index in np.flatnonzero(terminated | truncated):
                final[index] = info["final_obs"][index]
        if "next observation stored" in has:
            obs = torch.as_tensor(new_obs)
        outcome = map(torch.as_tensor, (final, reward, terminated, truncated, ~state["ended"]))
        rows.append((obs, action, policy.log_prob(action), *outcome))
        state["obs"] = new_obs
        state["ended"] = (terminated | truncated) & ("same step" not in has)
    names = "obs", "actions", "logp", "new_obs", "rewards", "terminateds", "truncateds", "is_real"
    return dict(zip(names, map(torch.stack, zip(*rows, strict=True)), strict=True))


def policy_of(agent, obs, has):
    logits = agent["actor"](obs) * (2 if "other temperature" in has else 1)
    if "softmax over batch" in has:
        return Categorical(probs=logits.softmax(0))
    if "probabilities" in has:
        return Categorical(probs=logits.softmax(-1))
    return Categorical(logits=logits.softmax(-1) if "softmax twice" in has else logits)


def add_targets(agent, batch, has):
    values = agent["critic"](batch["obs"])[..., 0]
    next_values = agent["critic"](batch["new_obs"])[..., 0]
    rewards = batch["rewards"].float() * (0.1 if "scaled" in has else 1)
    terminated = batch["terminateds"]
    ended = terminated | batch["truncateds"]
    if "bootstrap in reward" in has:
        rewards = rewards + GAMMA * next_values * (ended & ~terminated)
    stops = ended if has & {"time limit ends", "bootstrap in reward"} else terminated
    cuts = terminated if "trace leaks" in has else ended
    if "no mask" in has:
        stops = cuts = torch.zeros_like(ended)
    if "mask late" in has:
        stops = stops.roll(1, 0)
        cuts = cuts.roll(1, 0)
    deltas = rewards + GAMMA * next_values * ~stops - values
    advantages = torch.zeros_like(values)
    running = 0
    trace = 1 if "monte carlo" in has else 0 if "one step" in has else LAMBDA
    for t in range(LENGTH) if "forwards" in has else reversed(range(LENGTH)):
        advantages[t] = running = deltas[t] + GAMMA * trace * ~cuts[t] * running
    if "normalized first" in has:
        advantages = (advantages - advantages.mean()) / advantages.std()
    batch |= {"rewards": rewards, "values": values, "value_targets": advantages + values}
    batch["terminateds"] = ended if "bootstrap in reward" in has else terminated
    batch["advantages"] = -advantages if "advantage sign" in has else advantages
    if "standardized" in has:
        batch["advantages"] = (advantages - advantages.mean()) / advantages.std()


def as_rows(batch, has):
    rows = {name: column.flatten(0, 1) for name, column in batch.items()}
    for bug, names in {
        "targets transposed": ("advantages", "value_targets", "values"),
        "advantages transposed": ("advantages",),
        "actions transposed": ("actions",),
    }.items():
        rows |= {name: batch[name].T.flatten() for name in names if bug in has}
    if has.isdisjoint({"masked resets", "resets trained"}):
        rows = {name: column[rows["is_real"]] for name, column in rows.items()}
    return rows


def ppo_loss(agent, batch, has):
    policy = policy_of(agent, batch["obs"], has)
    actions = batch["actions"][:, None] if "action column" in has else batch["actions"]
    new_logp = policy.log_prob(actions)
    if "old logp anew" in has:
        batch["logp"] = new_logp.detach()
    values = agent["critic"](batch["obs"])
    values = values if "value column" in has else values[:, 0]
    advantages = batch["advantages"]
    if "advantage gradient" in has:
        advantages = batch["value_targets"] - values
    ratio = (new_logp - batch["logp"]).exp()
    pick = torch.max if "maximum" in has else torch.min
    gain = pick(ratio * advantages, ratio.clamp(0.9, 1.1) * advantages)
    errors = (values - batch["value_targets"]).square()  # The line of "value column".
    errors = errors.detach() if "critic detached" in has else errors
    bonus = (-0.01 if "entropy sign" in has else 0.01) * policy.entropy()
    losses = errors - bonus + (gain if "loss sign" in has else -gain)
    if "masked resets" in has:
        losses = losses * batch["is_real"]
    return losses.mean(), new_logp.detach() if "shown detached" in has else new_logp


def ppo(folder, *switches, iterations=4, is_watched=True, **options):
    has = set(switches)
    torch.manual_seed(0)
    if "same step" in has:
        pytest.importorskip("gymnasium", "1.1", "Only later releases can reset in the same step.")
    mode = {"autoreset_mode": "SameStep"} if "same step" in has else {}
    envs = gym.make_vec("CartPole-v1", COPIES, "sync", mode, max_episode_steps=TIME_LIMIT)
    agent = nn.ModuleDict(
        {"actor": network(2, *[nn.Dropout(0.1)] * ("dropout" in has)), "critic": network(1)}
    )
    agent["critic"][0].requires_grad_("frozen layer" not in has)
    trained = agent["actor"] if "critic left out" in has else agent
    optimizer = torch.optim.Adam(trained.parameters(), 1e-2)
    run = attach(agent, optimizer=optimizer, logdir=folder, **options) if is_watched else None
    envs = run.watch_env(envs) if run and "no env" not in has else envs
    state = {"obs": envs.reset(seed=0)[0], "ended": np.zeros(COPIES, bool)}
    for iteration in range(1, iterations + 1):
        with torch.no_grad():
            batch = collect(agent, envs, state, has)
            add_targets(agent, batch, has)
        rows = as_rows(batch, has)
        for indices in (
            part for _ in range(3) for part in torch.randperm(len(rows["obs"])).chunk(2)
        ):
            if has.isdisjoint({"never cleared", "cleared late"}):
                optimizer.zero_grad(set_to_none="zeros" not in has)
            for part in indices.chunk(2 if "accumulated" in has else 1):
                minibatch = {name: column[part] for name, column in rows.items()}
                loss, new_logp = ppo_loss(agent, minibatch, has)
                if run:
                    run.observe(
                        loss, {} if "no columns" in has else minibatch | {"new_logp": new_logp}
                    )
                loss.backward()
            if "cleared late" in has:
                optimizer.zero_grad()
            optimizer.step()
        if run:
            run.report(iteration * COPIES * LENGTH)
    if run:
        run.close()
    return agent


def dqn(folder, *switches, updates=60, steps_per_update=4):
    has = set(switches)
    torch.manual_seed(0)
    generator = np.random.default_rng(0)
    online = network(2)
    target = online if "alias" in has else copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), 1e-3)
    name = "reference" if "reference" in has else "target"
    with attach({"online": online, name: target}, optimizer=optimizer, logdir=folder) as run:
        env = run.watch_env(gym.make("CartPole-v1", max_episode_steps=TIME_LIMIT))
        obs = env.reset(seed=0)[0]
        memory = []
        for step in range(1, 200 + 4 * updates + 1):
            action = int(generator.integers(2))
            new_obs, reward, terminated, truncated, _ = env.step(action)
            following = (
                env.reset()[0] if (terminated or truncated) and "no reset" not in has else new_obs
            )
            stored = following if "reset observation" in has else new_obs
            is_done = terminated or (truncated and "time limit ends" in has)
            memory.append((obs, 0 if "greedy stored" in has else action, stored, reward, is_done))
            obs = new_obs if "final observation kept" in has else following
            if step > 200 and step % 4 == 0:
                drawn = [memory[index] for index in generator.integers(len(memory), size=64)]
                loss, batch = dqn_loss(online, target, drawn, has)
                run.observe(loss, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if step % 40 == 0:
                if has.isdisjoint({"never synced", "reference"}):
                    target.load_state_dict(online.state_dict())
                if "cut loose" in has and step > 200:
                    target = online
                run.report(step * steps_per_update // 4)


def dqn_loss(online, target, drawn, has):
    columns = (torch.as_tensor(np.array(column)) for column in zip(*drawn, strict=True))
    obs, actions, new_obs, rewards, terminateds = columns
    with torch.set_grad_enabled(
        not has.isdisjoint({"target with gradient", "own target with gradient"})
    ):
        next_values = (online if "own target with gradient" in has else target)(new_obs).amax(1)
        goes_on = 1 if "no mask" in has else terminateds if "mask inverted" in has else ~terminateds
        targets = (
            rewards.float() * (5 if "scaled within" in has else 1) + GAMMA * goes_on * next_values
        )
    outputs = online(obs)
    values = outputs[:, actions] if "indexed" in has else outputs.gather(1, actions[:, None])[:, 0]
    values = outputs.max(1).values if "best action trained" in has else values
    batch = {"obs": obs, "actions": actions, "new_obs": new_obs, "rewards": rewards}
    batch |= {"terminateds": terminateds, "value_targets": targets.detach()}
    return functional.smooth_l1_loss(values, targets.expand_as(values)), batch
