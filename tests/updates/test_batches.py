import math

import pytest
import torch

from rl_metrics_plugin import attach
from rl_metrics_plugin.updates.batches import BatchStatsCollector
from rl_metrics_plugin.updates.update import Transitions, Update
from tests.trainer.probes import MINIBATCHES, trainer


def measure(*batches, actions=None):
    """Give each batch of observations an iteration of its own, and return the last metrics."""
    collector = BatchStatsCollector()
    for observations in batches:
        for batch in ({"obs": observations, "actions": actions}, {"obs": torch.rand(32, 1)}):
            update = Update(live_batch=batch, real_steps=lambda: torch.ones(32))
            collector.after_backward(update.measured())
        values = collector.after_iteration()  # Only the first update counts.
    return {name: float(value) for name, value in values.items()}


def test_under_the_default_callbacks_only_an_iterations_first_batch_is_copied(
    tmp_path, monkeypatch
):
    copied = []
    for_later = Transitions.for_later

    def counting(self, name, most_rows):
        copied.append(name)
        return for_later(self, name, most_rows)

    monkeypatch.setattr(Transitions, "for_later", counting)
    with trainer(base=MINIBATCHES) as training, attach(training, logdir=tmp_path):
        for _ in range(3):
            rl = training.train()["rl"]
    assert copied == ["obs", "actions"] * 3
    assert {"batch", "gradients"} <= rl.keys()


def test_the_range_covers_every_part_and_the_scale_only_floats():
    image, position = torch.full((32, 4, 4), 255, dtype=torch.uint8), torch.full((32, 2), -3.0)
    observations = {
        "image": image,
        "position": position,
        "flags": torch.zeros(32, dtype=torch.bool),
    }
    assert measure(observations) == {"observation_range": 0, "observation_scale": 3}
    image[5, 1, 2] = 200
    assert measure(observations)["observation_range"] == 55


def test_repeats_count_only_if_the_observation_is_new():
    first, second = torch.rand(2, 8, 3, generator=torch.Generator().manual_seed(0)).repeat(1, 4, 1)
    assert measure(first, second)["repeated_observations"] == 0.75
    assert measure(first, first)["repeated_observations"] == 0


def test_action_entropy_is_that_of_the_batchs_histogram():
    values = measure(torch.zeros(32, 1), actions=torch.arange(32) % 4)
    assert values["action_entropy"] == pytest.approx(math.log(4))
