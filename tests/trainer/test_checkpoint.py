import subprocess
import sys

import numpy as np
import pytest
import torch

from rl_metrics_plugin import APPO, IMPALA, load_policy
from tests.trainer.probes import Chain, learner_of, stats, trainer, weights

EVERYTHING = {
    "use_kl_loss": True,
    "target_network_update_freq": 3,
    "scale_rewards": True,
    "observation_filter": "MeanStdFilter",
    "evaluation_interval": 1,
    "evaluation_duration": 2,
}


@pytest.fixture
def saved(tmp_path):
    with trainer(APPO, **EVERYTHING) as built:
        built.train()
        built.save(str(tmp_path))
    return tmp_path


def test_a_restored_run_goes_on_exactly_as_the_saved_one_would(tmp_path):
    with trainer(APPO, **EVERYTHING) as original, trainer(APPO, **EVERYTHING) as restored:
        original.train()
        original.save(str(tmp_path))
        original._loop._restart()  # Episodes under way are not saved.
        restored.restore(str(tmp_path))
        learner = learner_of(restored)
        assert learner.kl_coeff != 1
        assert learner.target.flat_weights().tobytes() != weights(restored)
        expected, result = original.train(), restored.train()
        assert weights(restored) == weights(original)
    assert result["training_iteration"] == 2
    for section in ("step", "sampling", "evaluation", "learner"):
        assert result["rl"][section] == expected["rl"][section]


def test_4000_steps_a_restore_and_4000_more_is_8000(tmp_path):
    config = {
        "env": Chain,
        "env_config": {"rewards": [1] * 10_000, "blind": True},
        "rollout_fragment_length": 50,
        "train_batch_size": 400,
        "min_sample_timesteps_per_iteration": 4000,
        "lr_schedule": [[0, 0.008], [8000, 0]],
    }
    with trainer(**config) as built:
        assert built.train()["timesteps_total"] == 4000
        built.save(str(tmp_path))
    with trainer(**config) as built:
        built.restore(str(tmp_path))
        result = built.train()
    assert result["timesteps_total"] == 8000
    assert stats(result)["learning_rate"] == pytest.approx(0.0018)  # The mean of 0.0036 down to 0.


@pytest.mark.parametrize("opt_type", ["adam", "rmsprop"])
def test_the_configs_settings_win_over_the_checkpoints(saved, opt_type):
    with trainer(APPO, **EVERYTHING, lr=0, kl_coeff=7, opt_type=opt_type) as built:
        built.restore(str(saved))
        learner = learner_of(built)
        assert learner.kl_coeff == 7
        before = learner.model.network.policy_head.weight.clone()
        built.train()
        assert torch.equal(learner.model.network.policy_head.weight, before)


def test_a_checkpoint_has_a_version_and_holds_no_code(saved):
    assert torch.load(saved / "checkpoint.pt", weights_only=True)["format_version"] == 3


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda d: d[:-100], lambda d: b"", lambda d: b"hi"])
def test_a_damaged_checkpoint_gives_a_clear_error(saved, damage):
    file = saved / "checkpoint.pt"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged"):
        load_policy(saved)


@pytest.mark.parametrize(
    ("contents", "message"),
    [({"format_version": 4}, "format version 4"), ({"code": Chain}, "more than tensors")],
)
def test_a_newer_or_foreign_file_is_refused(tmp_path, contents, message):
    with pytest.raises(FileNotFoundError, match="no checkpoint of this trainer"):
        load_policy(tmp_path)
    torch.save(contents, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match=message):
        load_policy(tmp_path)


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        (IMPALA, {}, "is of APPO, not IMPALA"),
        (APPO, {}, "does not fit this config: scalers"),
        (
            APPO,
            {**EVERYTHING, "model": {"fcnet_activation": "relu"}},
            "ELU, with a bound on the last layer there and relu here",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(saved, kind, config, message):
    with trainer(kind, **config) as built:
        before = weights(built)
        with pytest.raises(ValueError, match=message):
            built.restore(str(saved))
        assert weights(built) == before


def test_a_loaded_policy_explores_only_when_asked_and_checks_its_input(saved):
    policy, observation = load_policy(saved, seed=0), np.zeros(4)
    assert len({policy.act(observation) for _ in range(50)}) == 1
    assert len({policy.act(observation, explore=True) for _ in range(50)}) == 2
    with pytest.raises(ValueError, match=r"one observation .* not shape \(1, 4\)"):
        policy.act(observation[None])


@pytest.mark.slow
def test_a_policy_acts_without_ray_and_the_trainer_runs_without_rllib_or_a_cluster(saved):
    code = f"""if True:
        import sys
        sys.modules["ray.rllib"] = None
        import rl_metrics_plugin as plugin
        assert plugin.load_policy({str(saved)!r}).act([0, 0, 0, 0]) in (0, 1)
        assert "ray" not in sys.modules
        plugin.IMPALA(config={{"env": "CartPole-v1", "num_workers": 0}}).train()
        print(sys.modules["ray"].is_initialized())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
