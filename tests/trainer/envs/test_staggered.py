"""Environments whose episodes all end together are moved out of step, and no episode suffers."""

import numpy as np
import pytest

from rl_metrics_plugin import APPO
from rl_metrics_plugin.trainer.envs.batched import StaggeredEnvs
from rl_metrics_plugin.trainer.envs.spaces import ReadingRules
from rl_metrics_plugin.trainer.envs.steppers import ListStepper
from tests.trainer.probes import Chain, trainer, value


@pytest.mark.parametrize(("fragment_length", "phases"), [(8, 4), (16, 1)])
def test_only_episodes_longer_than_a_fragment_are_spread_over_their_phases(fragment_length, phases):
    chains = [Chain({"rewards": [1] * 16}) for _ in range(4)]
    envs = StaggeredEnvs(ListStepper(chains, ReadingRules()), fragment_length)
    envs.reset(0)
    for _ in range(100):
        envs.step({"default_policy": np.zeros(4, int)})
    assert len({chain.t for chain in chains}) == phases


@pytest.mark.parametrize("truncate", [False, True])
def test_waiting_changes_no_episode_and_no_count(truncate):
    chains = []

    class Counted(Chain):
        def step(self, action):
            chains.append(self)
            return super().step(action)

    with trainer(env=Counted, env_config={"rewards": [1] * 20, "truncate": truncate}) as built:
        chains.clear()
        *_, result = (built.train() for _ in range(4))
    sampling = result["rl"]["sampling"]
    assert (sampling["return_min"], sampling["return_max"]) == (20, 20)
    assert result["rl"]["step"] == len(chains)
    assert len({chain.t for chain in chains}) > 4


def test_waiting_changes_no_value():
    config = {"env_config": {"rewards": [0, 0, 0, 8]}, "gamma": 0.5, "rollout_fragment_length": 2}
    config |= {
        "min_sample_timesteps_per_iteration": 12_000,
        "lr_schedule": [[0, 0.01], [12_000, 0]],
    }
    with trainer(APPO, env=Chain, **config) as built:
        built.train()
        assert [value(built, t) for t in range(4)] == pytest.approx([1, 2, 4, 8], abs=0.1)
