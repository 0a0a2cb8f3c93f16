"""Each planted bug is named, and no right variation of the same loop gets a finding."""

import copy
import pickle
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from torch import nn

from examples import pytorch_loop
from rl_metrics_plugin import Audit, attach, default_callbacks
from rl_metrics_plugin.health.invariants import INVARIANTS
from tests.stored.test_noisy_logs import report
from tests.updates.audit.loops import dqn, findings_in, network, ppo

PPO_BUGS = {
    "never cleared": "gradients_not_cleared",
    "never cleared, accumulated": "gradients_not_cleared",
    "cleared late": "optimizer_without_effect",
    "critic detached": "weight_without_gradient",
    "critic left out": "weight_not_in_optimizer",
    "value column": "batch_broadcast",
    "value column, no columns, no env": "batch_broadcast",
    "action column": "batch_broadcast",
    "softmax twice": "normalized_twice",
    "softmax over batch": "normalized_over_batch",
    "advantage gradient": "target_has_gradient",
    "dropout": "first_ratio_not_one",
    "other temperature, no env": "first_ratio_not_one",
    "old logp anew": "ratio_stays_one",
    "loss sign": "policy_loss_sign",
    "loss sign, shown detached": "policy_loss_sign",
    "advantage sign": "policy_loss_sign",
    "maximum": "policy_loss_sign",
    "entropy sign": "entropy_penalized",
    "entropy sign, probabilities": "entropy_penalized",
    "next observation stored": "columns_misaligned",
    "actions transposed": "columns_misaligned",
    "targets transposed, same step": "columns_misaligned",
    "advantages transposed, same step": "columns_misaligned",
    "resets trained": "row_spans_episodes",
    "same step, reset observation": "row_spans_episodes",
    "no mask": "termination_ignored",
    "no mask, no env": "termination_ignored",
    "mask late, same step": "termination_ignored",
    "time limit ends": "time_limit_not_bootstrapped",
    "time limit ends, scaled, standardized": "time_limit_not_bootstrapped",
    "trace leaks, same step": "targets_leak",
    "trace leaks, masked resets": "targets_leak",
    "forwards": "targets_not_discounted",
    "normalized first": "targets_not_discounted",
}
RIGHT_PPO = [
    "plain",
    "same step",
    "masked resets",
    "masked resets, standardized, shown detached",
    "same step, bootstrap in reward",
    "same step, bootstrap in reward, scaled",
    "monte carlo, standardized",
    "one step, scaled",
    "accumulated, zeros",
    "probabilities, frozen layer",
    "no env",
    "no env, same step, bootstrap in reward",
    "no columns",
]
DQN_BUGS = {
    "alias": "target_network_trained",
    "target with gradient": "target_network_trained",
    "own target with gradient": "target_has_gradient",
    "indexed": "batch_broadcast",
    "best action trained": "columns_misaligned",
    "greedy stored": "columns_misaligned",
    "reset observation": "row_spans_episodes",
    "final observation kept": "row_spans_episodes",
    "no reset": "row_spans_episodes",
    "no mask": "termination_ignored",
    "mask inverted": "termination_ignored",
    "time limit ends": "time_limit_not_bootstrapped",
}


def named(folder):
    return [each["name"] for each in findings_in(folder) if each["severity"] != "info"]


@pytest.mark.parametrize("bug", PPO_BUGS)
def test_a_bug_in_ppo_is_named(bug, tmp_path, warned):
    ppo(tmp_path, *bug.split(", "))
    assert PPO_BUGS[bug] in named(tmp_path)
    assert len(warned()) == len(named(tmp_path))  # The audit itself has not failed.


@pytest.mark.parametrize("style", RIGHT_PPO)
def test_a_right_ppo_gets_no_finding(style, tmp_path, warned):
    ppo(tmp_path, *style.split(", "), iterations=8)
    assert (findings_in(tmp_path), warned()) == ([], [])


@pytest.mark.parametrize("bug", DQN_BUGS)
def test_a_bug_in_dqn_is_named(bug, tmp_path):
    dqn(tmp_path, bug)
    assert DQN_BUGS[bug] in named(tmp_path)


@pytest.mark.parametrize("style", ["plain", "scaled within"])
def test_a_right_dqn_gets_no_finding(style, tmp_path, warned):
    dqn(tmp_path, style)
    assert warned() == []


@pytest.mark.parametrize(
    ("style", "steps_per_update", "expected"),
    [
        ("never synced", 100, ["target_network_frozen"]),
        ("cut loose", 100, ["target_network_frozen"]),
        ("never synced", 4, []),
        ("reference", 100, []),
        ("plain", 100, []),
    ],
)
def test_a_target_network_is_frozen_only_after_any_usual_period(
    style, steps_per_update, expected, tmp_path
):
    dqn(tmp_path, style, updates=130, steps_per_update=steps_per_update)
    assert named(tmp_path) == expected


def test_a_finding_gives_the_line_of_the_operation_and_leaves_anomaly_mode_off(tmp_path):
    ppo(tmp_path, "value column")
    file, _, line = findings_in(tmp_path)[0]["advice"].rpartition("See ")[2].rpartition(":")
    assert "The line of" in Path(file).read_text().splitlines()[int(line) - 1]
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize("style", ["masked resets", "value column", "dropout"])
def test_the_audit_changes_no_weight(style, tmp_path):
    watched = ppo(tmp_path, style).state_dict()
    alone = ppo(tmp_path, style, is_watched=False).state_dict()
    assert all(map(torch.equal, watched.values(), alone.values()))


def test_with_all_columns_everything_is_checked(tmp_path):
    ppo(tmp_path)
    assert report(tmp_path, "--json")["not_checked"].keys().isdisjoint(PPO_BUGS.values())


def test_what_lacks_its_column_is_listed_with_the_column_to_add(tmp_path):
    ppo(tmp_path, "no columns", "no env")
    reasons = report(tmp_path, "--json")["not_checked"]
    assert reasons["first_ratio_not_one"] == "run.observe was given no logp, new_logp"
    assert "run.watch_env" in reasons["row_spans_episodes"]


def test_the_report_has_the_finding_unless_it_is_ignored(tmp_path):
    ppo(tmp_path / "told", "loss sign")
    (finding,) = report(tmp_path / "told", "--json")["findings"]
    assert (finding["check"], "minus sign" in finding["advice"]) == ("policy_loss_sign", True)
    assert report(tmp_path / "told", "--json", "--ignore", "policy_loss_sign")["findings"] == []
    ppo(
        tmp_path / "quiet",
        "loss sign",
        callbacks=[*default_callbacks(), Audit(ignore=["policy_loss_sign"])],
    )
    assert named(tmp_path / "quiet") == []


def test_a_misspelt_name_is_refused():
    with pytest.raises(ValueError, match="policy_loss_sign"):
        Audit(ignore=["policy_loss_sing"])


@pytest.mark.parametrize(
    ("clears_first", "expected"), [(True, []), (False, ["gradients_not_cleared"])]
)
def test_an_actors_gradient_must_be_cleared_from_the_critic(clears_first, expected, tmp_path):
    models = {"actor": network(4), "critic": network(1)}
    optimizers = {name: torch.optim.Adam(model.parameters()) for name, model in models.items()}
    with attach(models, optimizer=optimizers, logdir=tmp_path) as run:
        for step in range(5):
            for name in ("critic", "actor"):
                obs = torch.randn(8, 4)
                loss = models["critic"](obs if name == "critic" else models["actor"](obs)).mean()
                if clears_first:
                    optimizers[name].zero_grad()
                loss.backward()
                optimizers[name].step()
                optimizers[name].zero_grad()
            run.report(step)
    assert named(tmp_path) == expected


@pytest.mark.parametrize(("sign", "expected"), [(-1, []), (1, ["policy_loss_sign"])])
def test_an_actor_has_to_climb_its_critic(sign, expected, tmp_path):
    models = {"actor": network(4), "critic": network(1)}
    optimizers = {name: torch.optim.Adam(model.parameters()) for name, model in models.items()}
    with attach(models, optimizer=optimizers, logdir=tmp_path) as run:
        for step in range(5):
            batch = {"obs": torch.randn(8, 4), "rewards": torch.full([8], -9.0)}
            for name, optimizer in optimizers.items():
                if name == "actor":
                    loss = sign * models["critic"](models["actor"](batch["obs"])).mean()
                else:  # Its gradient is the same in every row, too.
                    loss = (models["critic"](batch["obs"])[:, 0] - batch["rewards"]).abs().mean()
                run.observe(loss, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            run.report(step)
    assert named(tmp_path) == expected


def test_the_example_loop_passes_its_own_audit(tmp_path, warned):
    gym.register("ShortCartPole-v0", gym.spec("CartPole-v1").entry_point, max_episode_steps=20)
    pytorch_loop.train({"env": "ShortCartPole-v0", "steps": 4096, "lr": 3e-3}, tmp_path)
    assert warned() == []
    assert report(tmp_path, "--json")["not_checked"].keys().isdisjoint(INVARIANTS)


def quantiles(model, obs):
    return (model(obs)[:, :, None] - torch.randn(8, 1, 8)).abs().mean()


def dueling(model, obs):
    outputs = model(obs)
    return (outputs[:, :1] + outputs - outputs.mean(1, keepdim=True)).square().mean()


def all_pairs(model, obs):
    scores = model(obs)[:, 0]
    return (scores[:, None] - scores[None, :] - 1).square().mean()


def gradient_penalty(model, obs):
    obs.requires_grad_()
    outputs = model(obs).sum()
    return outputs + torch.autograd.grad(outputs, obs, create_graph=True)[0].square().mean()


def step_by_step(model, obs):
    return torch.stack([model(obs + step)[:, 0] for step in range(8)]).square().mean()


@pytest.mark.parametrize("loss_of", [quantiles, dueling, all_pairs, gradient_penalty, step_by_step])
def test_square_tensors_that_are_meant_get_no_finding(loss_of, tmp_path, warned):
    model = network(8)
    optimizer = torch.optim.Adam(model.parameters())
    with attach(model, optimizer=optimizer, logdir=tmp_path) as run:
        for step in range(12):
            optimizer.zero_grad()
            loss_of(model, torch.randn(8, 4)).backward()
            optimizer.step()
            run.report(step)
    assert warned() == []


def test_a_watched_environment_is_used_copied_and_pickled_as_before(tmp_path):
    model = nn.Linear(1, 1)
    with attach(model, optimizer=torch.optim.Adam(model.parameters()), logdir=tmp_path) as run:
        env = run.watch_env(gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")))
        first = env.reset(seed=0)[0]
        for twin in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
            assert (twin.reset(seed=0)[0] == first).all()
        assert (env.spec.id, list(env.return_queue)) == ("CartPole-v1", [])
        with pytest.raises(TypeError, match="gymnasium environment"):
            run.watch_env("CartPole-v1")
    assert env.step(0)[1] == 1
