"""Encoders, custom models with a state, sets, a privileged critic, and weights from elsewhere."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rl_metrics_plugin import (
    APPO,
    IMPALA,
    Rule,
    attach,
    check_train_results,
    default_callbacks,
    load_policy,
    replay,
)
from tests.cli.test_policies import ALLOW, evaluated
from tests.stored.files import command
from tests.trainer.crews import crew
from tests.trainer.probes import (
    MINIBATCHES,
    TINY,
    Chain,
    Match,
    learner_of,
    stats,
    towers,
    trainer,
    value,
    weights,
)

PAIR = spaces.Box(-9, 9, (2,))
UNIT = spaces.Box(0, 1, (1,))


class Encoder(nn.Module):
    def __init__(self, observation_space, width=8):
        super().__init__()
        self.layer = nn.Linear(2, width)

    def forward(self, observations):
        return self.layer(observations["own"]).tanh() + observations["entities"][..., -1].sum(
            1, True
        )


class Memory(nn.Module):
    """Its extra loss pulls `spare` to 3, which nothing else touches."""

    state_size = 8

    def __init__(self, observation_space, num_outputs, critic_observation_space=None):
        super().__init__()
        self.cell = nn.GRUCell(2, 8)
        self.policy, self.value = nn.Linear(8, num_outputs), nn.Linear(8, 1)
        self.spare = nn.Parameter(torch.zeros(()))

    def forward(self, observations, state, critic_observations=None):
        is_dict = isinstance(observations, dict)
        state = self.cell(
            observations["own"] if is_dict else nn.functional.one_hot(observations, 2).float(),
            state,
        )
        hint = critic_observations["secret"] if critic_observations else 0
        return self.policy(state), self.value(state) + hint, state, {"pull": (self.spare - 3) ** 2}


class Crowd(gym.Env):
    """Pays for saying whether any entity is red, and pays `secret` too. It forbids action 2."""

    action_space = spaces.Discrete(3)

    def __init__(self, config):
        self.stack = config.get("stack", False)
        entity = spaces.Dict(colour=spaces.Discrete(2), place=PAIR)
        entities = spaces.Sequence(entity, stack=self.stack)
        self.observation_space = spaces.Dict(entities=entities, own=PAIR, secret=UNIT)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.colours = (self.np_random.random(self.np_random.integers(6)) < 0.3).astype(int)
        self.secret = self.np_random.integers(2)
        places = self.np_random.uniform(-1, 1, (len(self.colours), 2)).astype(np.float32)
        entities = {"colour": self.colours, "place": places}
        if not self.stack:
            entities = tuple(
                {"colour": c, "place": p} for c, p in zip(self.colours, places, strict=True)
            )
        self.seen = {
            "entities": entities,
            "own": np.zeros(2, np.float32),
            "secret": np.float32([self.secret]),
        }
        return self.seen, {}

    def action_masks(self):
        return [True, True, False]

    def step(self, action):
        assert action != 2
        return self.seen, float(action == self.colours.any()) + self.secret, True, False, {}


def crowds(config):
    return gym.vector.SyncVectorEnv([lambda: Crowd(config)] * config.num_envs)


CROWD = {"env": Crowd, "critic_only": ["secret"], "max_sequence_length": 5}
MODELS = {
    "built-in": {"use_lstm": True},
    "encoder": {"custom_encoder": f"{__name__}:Encoder", "custom_encoder_config": {"width": 4}},
    "whole": {"custom_model": Memory},
}


@pytest.mark.parametrize("config", [{}, {"env_config": {"stack": True}}, {"env": crowds}])
def test_a_set_is_read_and_only_the_critic_knows_the_secret(config, tmp_path):
    env = Crowd(config.get("env_config", {}))
    with trainer(**{**CROWD, **config}, observation_filter="auto") as built:
        for _ in range(12):
            built.train()
        seen, _ = env.reset(seed=0)
        low, high = (value(built, {**seen, "secret": np.float32([x])}) for x in (0, 1))
        built.save(str(tmp_path))
    assert high - low == pytest.approx(1, abs=0.3)
    policy = load_policy(tmp_path)
    right = 0
    for seed in range(100):
        seen, _ = env.reset(seed=seed)
        del seen["secret"]
        right += policy.act(seen, action_masks=env.action_masks()) == env.colours.any()
    assert right >= 95
    with pytest.raises(ValueError, match=r"action_masks=env.action_masks\(\)"):
        policy.act(seen)


def test_the_order_of_entities_and_their_padding_change_nothing_and_none_is_dropped(tmp_path):
    with trainer(**CROWD, observation_filter="auto") as built:
        built.train()
        built.save(str(tmp_path))
        entities = [{"colour": n % 2, "place": np.float32([n, -n])} for n in range(6)]
        seen = {"own": np.ones(2), "entities": entities[:3], "secret": np.zeros(1)}
        trimmed = value(built, seen)
        learner_of(built).model.takes_shortcuts = False
        assert value(built, {**seen, "entities": entities[2::-1]}) == pytest.approx(
            trimmed, abs=1e-5
        )
    with pytest.raises(ValueError, match="has 6 entities, and max_sequence_length is 5"):
        load_policy(tmp_path).act({**seen, "entities": entities}, action_masks=[1, 1, 0])


@pytest.mark.parametrize("name", MODELS)
def test_each_network_is_replayed_restored_evaluated_and_exported(name, tmp_path, warned):
    config = {**CROWD, "model": MODELS[name]}
    callbacks = default_callbacks(rules=[Rule("second", lambda update: update.number == 2, "dump")])
    with (
        trainer(APPO, MINIBATCHES, **config) as built,
        trainer(APPO, MINIBATCHES, **config) as other,
    ):
        with attach(built, logdir=tmp_path / "logs", callbacks=callbacks):
            result = built.train()
        other.restore(built.save(str(tmp_path / "saved")))
        assert weights(other) == weights(built)
    check_train_results(result)
    assert (result["rl"]["health"]["plugin_faults"], warned()) == (0, [])
    again = replay(tmp_path / "logs", allow_pickle=name != "built-in")
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)
    assert evaluated(tmp_path / "saved", "--episodes", 4)["episodes"] == 4
    pytest.importorskip("onnxruntime")
    done = command("export", tmp_path / "saved", ALLOW, "-o", tmp_path / "p.onnx")
    assert "obs/entities: tensor(float) ['batch', 5, 5]" in done.stdout, done.output
    assert "secret" not in done.stdout


def test_two_towers_train_a_whole_model_as_one_does(cluster):
    results = []
    for layout in ({}, towers(2)):
        with trainer(**CROWD, model=MODELS["whole"], **layout) as built:
            results.append(stats(built.train()))
    assert results[1]["extra_losses"] == pytest.approx(results[0]["extra_losses"], rel=1e-4)
    assert results[1]["total_loss"] == pytest.approx(results[0]["total_loss"], rel=1e-3)


def test_a_custom_model_remembers_and_its_extra_loss_is_trained_and_logged():
    config = {"env": Match, "env_config": {"delay": 2}, "model": MODELS["whole"], "lr": 0.03}
    with trainer(**config) as built:
        results = [built.train() for _ in range(40)]
        assert learner_of(built).model.network.spare.item() == pytest.approx(3, abs=0.3)
    assert 8 < stats(results[0])["extra_losses"]["pull"] < 9
    assert results[-1]["rl"]["sampling"]["return_mean"] > 0.9


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**CROWD, "critic_only": ["secrets"]}, r"'secrets', which is not found.*'own', 'secret'"),
        ({"critic_only": ["state"]}, r"no Dict, and the environment has no state\(\)"),
        (
            {**CROWD, "model": {"vf_share_layers": True}},
            "the policy would see what is in critic_only",
        ),
        ({**CROWD, "max_sequence_length": 2}, "and max_sequence_length is 2"),
        ({"model": {"custom_encoder": lambda space: nn.Flatten(0)}}, r"shape \(2, features\)"),
        ({"initial_weights": "nowhere"}, "initial_weights cannot be used.*nowhere does not exist"),
        ({"initial_weights": {"weights": {}}}, "holds only tensors"),
    ],
)
def test_a_wrong_network_is_named(config, message):
    with pytest.raises(ValueError, match=message), trainer(**config) as built:
        built.train()


def test_a_policy_starts_from_another_run_at_step_0_even_of_the_other_algorithm(tmp_path):
    with trainer(IMPALA, TINY) as first:
        first.train()
        first.save(str(tmp_path))
        with trainer(APPO, TINY, initial_weights=tmp_path, seed=1) as second:
            assert (
                weights(second)
                == weights(first)
                == learner_of(second).target.flat_weights().tobytes()
            )
            assert (second._loop.progress.steps, learner_of(second).updates) == (0, 0)
    with pytest.raises(ValueError, match=r"initial_weights cannot be used.*does not fit"):
        APPO(
            config={
                **TINY,
                "env": Chain,
                "env_config": {"rewards": [1]},
                "initial_weights": tmp_path,
            }
        )


def test_a_run_with_several_policies_needs_initial_policy(tmp_path):
    with trainer(**crew(a=(0, 0, 1, "box"), b=(0, 0, 1, "box")), policies=["a", "b"]) as pair:
        pair.save(str(tmp_path))
        alone = {**crew(c=(0, 0, 1, "box")), "initial_weights": tmp_path}
        with trainer(**alone, initial_policy="b") as built:
            assert weights(built) == learner_of(pair, "b").model.flat_weights().tobytes()
    with pytest.raises(ValueError, match="Name one in initial_policy"):
        APPO(config={**TINY, **alone})


def test_a_policy_that_was_trained_without_the_sequence_is_evaluated_without_it(tmp_path):
    without = [{gym.wrappers.FilterObservation: {"filter_keys": ["own", "secret"]}}]
    with trainer(env=Crowd, env_wrappers=without) as built:
        built.save(str(tmp_path))
    whole = "--env", f"{__name__}:crowds"
    assert evaluated(tmp_path, *whole, "--episodes", 4)["episodes"] == 4


def test_a_plain_state_dict_sees_the_inputs_that_it_was_trained_on_also_after_a_restore(tmp_path):
    module = Encoder(None, 4)
    torch.save(module.state_dict(), tmp_path / "w.pt")
    config = {
        **CROWD,
        "model": MODELS["encoder"],
        "initial_weights": str(tmp_path / "w.pt"),
        "lr": 0,
    }
    with trainer(APPO, TINY, **config) as built, trainer(APPO, TINY, **config) as other:
        built.train()
        other.restore(built.save(str(tmp_path / "saved")))
        model = learner_of(other).model
    assert not model.scalers
    for torso in (model.network.torso, model.network.value_torso):
        assert torso.custom_encoder.module.layer.weight.equal(module.layer.weight)
    for wrong, message in (
        (Encoder(None, 5).state_dict(), r"is \(5, 2\) there and \(4, 2\) here"),
        ({"layer.weight": module.layer.weight}, "They lack layer.bias"),
    ):
        with pytest.raises(ValueError, match=message):
            APPO(config={**TINY, **config, "initial_weights": wrong})
