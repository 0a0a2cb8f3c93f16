"""The bundled trainer's KLs, ratios and explained variance are what their names say."""

import pytest

from rl_metrics_plugin import APPO, IMPALA, attach
from tests.trainer.probes import Chain, learner_of, stats, trainer


@pytest.mark.parametrize("kind", [IMPALA, APPO])
def test_the_same_ruinous_settings_fire_kl_spike_on_both_algorithms(kind, tmp_path):
    target = {"target_network_update_freq": 1} if kind is APPO else {}
    with trainer(kind, lr=0.3, num_sgd_iter=8, **target) as built, attach(built, logdir=tmp_path):
        result = built.train()
    assert result["rl"]["health"]["checks"]["kl_spike"] == 1
    assert ("target_kl" in stats(result)) == (kind is APPO)


def test_appo_tells_its_target_network_from_the_behaviour_policy():
    # The policy samples and stands still, while its target network prefers action 0.
    with trainer(APPO, lr=0, target_network_update_freq=10**6) as built:
        biases = [p for p in learner_of(built).target.parameters() if p.shape == (2,)]
        biases[0][0] += 3
        learner = stats(built.train())
    assert learner["behaviour_kl"] == pytest.approx(0, abs=1e-6)
    assert learner["current_over_behaviour_mean"] == pytest.approx(1)
    assert learner["current_over_behaviour_max"] == pytest.approx(1, abs=1e-5)
    # From (0.953, 0.047) to (0.5, 0.5).
    assert learner["target_kl"] == pytest.approx(0.502, abs=0.01)
    assert learner["target_over_behaviour_max"] == pytest.approx(0.953 / 0.5, abs=0.02)
    assert learner["target_over_behaviour_mean"] == pytest.approx(1, abs=0.2)


def test_impalas_ratio_is_of_the_current_policy():
    with trainer(lr=0.05, num_sgd_iter=3) as built:
        learner = stats(built.train())
    assert learner["current_over_behaviour_max"] > 1.01
    assert [name for name in learner if name.startswith("target")] == []


@pytest.mark.parametrize("reward", [0, 0.3])
def test_explained_variance_is_absent_where_the_targets_do_not_vary(reward):
    with trainer(env=Chain, env_config={"rewards": [reward]}, vtrace=False) as built:
        result = built.train()
    assert "explained_variance" not in stats(result)
    assert "explained_variance" not in result["info"]["learner"]["default_policy"]["learner_stats"]
    assert "value_loss" in stats(result)
