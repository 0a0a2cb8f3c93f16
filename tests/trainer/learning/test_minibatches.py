"""Minibatches, standardized advantages, the adaptive learning rate, and the defaults."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin import APPO, IMPALA, DebugHooks, Rule, attach, explain, replay
from rl_metrics_plugin.trainer.config import APPOConfig, Config
from rl_metrics_plugin.trainer.defaults import for_spaces, parse_config
from rl_metrics_plugin.trainer.learning.collectives import Collectives
from rl_metrics_plugin.trainer.learning.epochs import Epoch
from rl_metrics_plugin.trainer.learning.minibatches import Shuffler
from rl_metrics_plugin.trainer.learning.optimizers import FIRST_LR, adapted_lr, damped_lr
from rl_metrics_plugin.trainer.models.model import ModelSpec
from tests.gpu.rig import CPU, POLICY, Rig
from tests.planted import Faulty, dumps, state_of
from tests.trainer.crews import COMINGS_AND_GOINGS
from tests.trainer.probes import MINIBATCHES, TINY, Chain, learner_of, stats, towers, trainer

LSTM = {"model": {"use_lstm": True, "lstm_cell_size": 4}}


@given(st.integers(1, 5), st.integers(1, 6), st.integers(1, 9), st.booleans(), st.integers(0, 99))
def test_an_epoch_deals_out_each_valid_step_once(rows, columns, size, by_sequence, seed):
    rng = np.random.default_rng(seed)
    valid = rng.random((rows, columns)) < 0.7
    shuffler = Shuffler(valid, size, Collectives(torch.device("cpu")), by_sequence=by_sequence)
    numbered = shuffler.as_units(
        torch.arange(1, valid.size + 1).reshape(valid.shape) * torch.tensor(valid)
    )
    deal = shuffler.deal(rng)
    dealt = [
        numbered[:, units] * real for units, real in zip(deal.units, deal.is_real, strict=True)
    ]
    assert [int(numbers.count_nonzero()) for numbers in dealt] == deal.valid_steps
    seen = sorted(n for numbers in dealt for n in numbers.ravel().tolist() if n)
    assert seen == (np.flatnonzero(valid) + 1).tolist()
    assert deal.units.shape[1] == (math.ceil(size / rows) if by_sequence else size)
    for units, real in zip(deal.units, deal.is_real, strict=True):
        assert not real.any() or set(units.tolist()) == set(units[real].tolist())


def updates_of(kind, folder, read, **config):
    """Train for one iteration, and return what `read` makes of each update."""
    seen = []
    hooks = DebugHooks([Rule("spy", lambda update: seen.append(read(update)))])
    with (
        trainer(kind, MINIBATCHES, **config) as built,
        attach(built, logdir=folder, callbacks=[hooks]),
    ):
        assert built.train()["rl"]["health"]["plugin_faults"] == 0
    return seen


@pytest.mark.parametrize("kind", [IMPALA, APPO])
@pytest.mark.parametrize("model", [{}, LSTM])
def test_each_epoch_has_every_step_in_a_new_order_with_standardized_advantages(
    kind, model, tmp_path
):
    seen = updates_of(
        kind, tmp_path, lambda update: dict(update.transitions), env="Pendulum-v1", **model
    )
    assert {len(rows["rewards"]) for rows in seen} == {16}
    first, second = (
        {k: torch.cat([rows[k] for rows in epoch]) for k in epoch[0]}
        for epoch in (seen[:4], seen[4:8])
    )
    assert first["rewards"].tolist() != second["rewards"].tolist()
    assert first["rewards"].sort()[0].tolist() == second["rewards"].sort()[0].tolist()
    assert len(first["rewards"].unique()) == 64
    for epoch in (first, second):
        assert torch.std_mean(epoch["advantages"], correction=0) == pytest.approx((1, 0), abs=1e-5)


@pytest.mark.parametrize("model", [{}, LSTM])
def test_a_minibatch_has_the_outputs_that_the_sampler_had(model, tmp_path):
    def read(update):
        batch = update.batch
        outputs = update.model.outputs([batch["obs"]], batch["first"], batch["state"][0])
        return torch.allclose(outputs[batch["valid"]], batch["outputs"][batch["valid"]], atol=1e-7)

    assert set(updates_of(APPO, tmp_path, read, lr=0, **model)) == {True}


def test_each_of_several_policies_has_minibatches_of_its_own_valid_steps(tmp_path):
    seen = updates_of(
        APPO,
        tmp_path,
        lambda u: (u.policy, *u.transitions["rewards"].unique().tolist()),
        **COMINGS_AND_GOINGS,
    )
    counts = Counter(seen)
    assert counts.keys() == {("a", 1), ("b", 10)}
    assert counts["a", 1] > 2 * counts["b", 10]


@pytest.mark.parametrize("model", [{}, LSTM])
def test_a_minibatchs_dump_blames_the_step_and_replays(model, tmp_path):
    fault = {"at": 10, "reward": math.nan, "where": (0, 3)}
    config = {"env": Faulty, "env_config": fault, **model}
    with (
        trainer(APPO, MINIBATCHES, **config) as built,
        attach(built, logdir=tmp_path, callbacks=[DebugHooks()]),
    ):
        built.train()
    finding, again = explain(tmp_path)[0], replay(tmp_path)
    assert (finding.name, finding.source) == (
        "rewards",
        {"sampler": 0, "environment": 3, "step": 10},
    )
    assert (again.loss_reproduced, again.gradients_reproduced) == (True, True)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (APPO, {}),
        (APPO, {"target_network_update_freq": 3, "use_kl_loss": True, "env": "Pendulum-v1"}),
        (IMPALA, {"minibatch_size": None}),
        pytest.param(IMPALA, {"minibatch_size": None, **towers(2)}, marks=pytest.mark.ray),
    ],
)
def test_a_healthy_update_replays(kind, config, tmp_path, request):
    if "num_gpus" in config:
        request.getfixturevalue("cluster")
    hooks = DebugHooks([Rule("fifth", lambda update: update.number == 5, "dump")])
    with (
        trainer(kind, MINIBATCHES, **config) as built,
        attach(built, logdir=tmp_path, callbacks=[hooks]),
    ):
        built.train()
    again = replay(dumps(tmp_path)[0])
    assert (again.loss_reproduced, again.gradients_reproduced) == (
        True,
        None if "num_gpus" in config else True,
    )


@pytest.mark.parametrize("fault", [{"reward": math.nan}, {"sees": math.nan}])
@pytest.mark.parametrize("config", [{}, LSTM, {"minibatch_size": None}])
def test_with_skip_a_nan_reaches_no_weight_and_no_scaler_and_training_goes_on(
    fault, config, tmp_path
):
    hooks = DebugHooks([Rule("non_finite", lambda update: update.non_finite, "skip")])
    config = {"env": Faulty, "env_config": {"at": 10, "where": (0, 3), **fault}, **config}
    with (
        trainer(APPO, MINIBATCHES, **config) as built,
        attach(built, logdir=tmp_path, callbacks=[hooks]),
    ):
        skipped = [built.train()["rl"]["health"]["skipped_updates"] for _ in range(4)]
        learner = learner_of(built)
        assert np.isfinite(learner.model.flat_weights()).all()
        assert learner.return_moments.variance.isfinite()
        before = state_of(learner.model, [])
        built.train()
        assert state_of(learner.model, []) != before
    assert skipped[-1] == skipped[-2] > 0  # It ends with the episode.


def learning_rates(**config):
    seen = []
    with trainer(APPO, MINIBATCHES, after_train_step=seen.append, **config) as built:
        for _ in range(3):
            built.train()
    return [update["default_policy"]["learner_stats"]["learning_rate"] for update in seen]


def test_only_an_unset_learning_rate_adapts():
    assert set(learning_rates(lr=1e-4)) == set(learning_rates(lr_schedule=[[0, 1e-4]])) == {1e-4}
    rates = learning_rates()
    assert rates[0] == FIRST_LR < max(rates)


def test_the_learning_rate_moves_against_the_kl_and_ignores_a_nan():
    rates = [adapted_lr(3e-4, kl, updates=40, step=0) for kl in (0, 0.02, 1, math.nan)]
    assert rates == pytest.approx([4.5e-4, 3e-4, 2e-4, 3e-4])


def test_the_adapted_learning_rate_survives_a_restore(tmp_path):
    with trainer(APPO, MINIBATCHES) as first, trainer(APPO, MINIBATCHES) as second:
        first.train()
        second.restore(first.save(str(tmp_path)))
        assert learner_of(second).adaptive_lr == learner_of(first).adaptive_lr != FIRST_LR


@pytest.mark.parametrize(("env", "expected"), [("CartPole-v1", 0.01), ("Pendulum-v1", 0)])
def test_only_discrete_actions_get_an_entropy_bonus_by_default(env, expected):
    with trainer(APPO, TINY, env=env) as built:
        assert stats(built.train())["entropy_coeff"] == expected


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        ({"num_sgd_iter": 3}, 3),
        ({"num_epochs": 3}, 24),
        ({"num_sgd_iter": 3, "minibatch_size": 1024}, 6),
    ],
)
def test_num_sgd_iter_alone_still_counts_the_updates_per_batch(settings, updates):
    endless = {"env": Chain, "env_config": {"rewards": [1] * 999, "blind": True}, "num_workers": 0}
    with trainer(APPO, endless, min_sample_timesteps_per_iteration=0, **settings) as built:
        assert [built.train()["rl"]["step"] for _ in range(3)] == [2048] * 3
        assert learner_of(built).updates == updates


@pytest.mark.parametrize("kind", [Config, APPOConfig])
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "train_batch_size": st.integers(1, 10**6),
            "num_workers": st.integers(0, 99),
            "num_envs_per_worker": st.integers(1, 999),
        },
    )
)
def test_the_defaults_fit_any_given_sizes_and_replace_none(kind, given):
    config = parse_config(kind, {"env": "x", **given})
    assert {name: getattr(config, name) for name in given} == given
    assert config.num_epochs == 1 or kind is APPOConfig


def test_faint_advantages_lower_the_rate_down_to_a_tenth():
    rates = damped_lr(1e-3, torch.tensor([1, 0.05, 0.025, 0, math.nan])).tolist()
    assert rates == pytest.approx([1e-3, 1e-3, 5e-4, 1e-4, 1e-3])


@pytest.mark.parametrize(("given", "share"), [(None, 0.1), (1e-3, 1)])
def test_only_an_unset_rate_is_lowered_when_nothing_is_left_to_learn(given, share):
    config = {"env": Chain, "env_config": {"rewards": [1]}, "lr": given}
    with trainer(APPO, MINIBATCHES, **config) as built:
        *_, result = (built.train() for _ in range(12))
        full = given or learner_of(built).adaptive_lr
    assert stats(result)["learning_rate"] == pytest.approx(share * full, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "actions", "highest"),
    [
        (Config, spaces.Discrete(2), 1.2e-3),
        (Config, spaces.Box(-1, 1, (2,)), 3e-3),
        (APPOConfig, spaces.Discrete(2), 3e-3),
    ],
)
def test_only_impalas_rate_for_discrete_actions_stays_lower(kind, actions, highest, monkeypatch):
    monkeypatch.setattr(Epoch, "kl_over_batch", lambda epoch: 0.0)
    rig = Rig(CPU, kind, lr=None, env_config={"actions": actions})
    rig.train(6)
    assert rig.tower.learners[POLICY].adaptive_lr == highest


def defaults_for(observations, actions, kind=APPOConfig, **given):
    config = parse_config(kind, {"env": "x", **given})
    return for_spaces(config, [ModelSpec.of(observations, actions, config.model, "auto")])


@pytest.mark.parametrize(
    ("entries", "expected"),
    [(1, (-0.5, 0.95)), (3, (-0.5, 0.95)), (6, (-0.92, 0.83)), (17, (-1.2, 0.75))],
)
def test_an_action_with_more_entries_gets_less_noise_and_a_shorter_trace(entries, expected):
    task = spaces.Box(-1, 1, (4,)), spaces.Box(-1, 1, (entries,))
    config = defaults_for(*task)
    assert (config.initial_log_std, config.lambda_) == expected
    given = defaults_for(*task, initial_log_std=-0.5, lambda_=0.95)
    assert (given.initial_log_std, given.lambda_) == (-0.5, 0.95)
    assert defaults_for(*task, Config).lambda_ == 1


@pytest.mark.parametrize(("side", "expected"), [(10, (0.98, 0.04)), (84, (0.95, 0.02))])
def test_a_small_grid_explores_for_longer_than_a_frame(side, expected):
    config = defaults_for(spaces.Box(0, 255, (side, side, 3), np.uint8), spaces.Discrete(3))
    assert (config.lambda_, config.entropy_coeff) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"num_gpus": 1}, (128, 8192, 1024)),
        ({"num_gpus": 1, "rollout_fragment_length": 8}, (128, 2048, 256)),
        ({"num_gpus": 1, "num_workers": 8}, (32, 16384, 1024)),
        ({"num_gpus": 1, "train_batch_size": 2048}, (32, 2048, 256)),
        ({"num_gpus": 1, "num_envs_per_worker": 32}, (32, 2048, 256)),
        ({"num_gpus": 1, "_fake_gpus": True}, (32, 2048, 256)),
    ],
)
def test_the_default_sizes_grow_on_a_gpu(given, expected):
    config = parse_config(APPOConfig, {"env": "x", **given})
    assert (config.num_envs_per_worker, config.train_batch_size, config.minibatch_size) == expected


@pytest.mark.parametrize("model", [{}, LSTM])
def test_each_update_reports_its_own_statistics_although_an_epochs_are_computed_together(
    model, tmp_path
):
    reported = []
    terms = updates_of(
        APPO, tmp_path, lambda update: dict(update.terms), minibatch_size=24, **model
    )
    settings = {"minibatch_size": 24, "after_train_step": reported.append, **model}
    with trainer(APPO, MINIBATCHES, **settings) as built:
        built.train()
    for alone, together in zip(terms, reported, strict=True):
        together = together["default_policy"]["learner_stats"]
        shared = alone.keys() & together.keys()
        assert len(shared) > 10
        expected = pytest.approx({name: alone[name] for name in shared}, abs=1e-5)
        assert {name: together[name] for name in shared} == expected
