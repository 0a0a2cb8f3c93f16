"""The CUDA path, with no Ray. All but the last test need a GPU."""

import math

import numpy as np
import pytest
import torch
import torch.multiprocessing

from rl_metrics_plugin.trainer.config import APPOConfig
from rl_metrics_plugin.trainer.defaults import parse_config
from rl_metrics_plugin.trainer.envs.source import EnvSource, find_spec
from rl_metrics_plugin.trainer.learning.collectives import Collectives, join, open_store
from rl_metrics_plugin.trainer.learning.tower import Tower, TowerSpec
from rl_metrics_plugin.trainer.models.policy_mapping import find_policies
from rl_metrics_plugin.trainer.sampling.batches import FragmentSlice, SequenceQueue
from rl_metrics_plugin.trainer.sampling.sampler import Sampler, SamplerSpec

SETTINGS = {
    "env": "CartPole-v1",
    "model": {"use_lstm": True},
    "num_gpus": 1,
    "minibatch_size": 20,
    "num_epochs": 2,
    "opt_type": "rmsprop",
    "use_kl_loss": True,
    "scale_rewards": True,
    "observation_filter": "MeanStdFilter",
}


def gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")


def trained(group):
    """The weights after four batches, all of which load before the first one trains."""
    torch.backends.cudnn.allow_tf32 = False  # The CPU does not round like that.
    config = parse_config(APPOConfig, SETTINGS)
    env, models, policies = find_policies(config, EnvSource(find_spec(config.env), {}))
    tower = Tower(TowerSpec.of(models, config, seed=0), group, fetch=lambda data: data)
    sampler = Sampler(
        SamplerSpec(env, models, policies, 5, 8, False, dict.fromkeys(policies, 0.99)), worker=0
    )
    sampler.reset(seed=0)
    (policy,), queue = policies, SequenceQueue()
    for number in range(4):
        sample, fragments = sampler.sample(tower.weights())
        queue.put(FragmentSlice(fragments, sample.sequence_steps[policy]))
        tower.load(number, policy, queue.take_shards(5, group.size)[group.rank])
    for number in sorted([*range(4)] * config.num_epochs):
        losses = [update.read().get("total_loss", 0) for update in tower.train_epoch(number, 0)]
        assert list(map(math.isfinite, losses)) == [True] * 2
    assert not any(each.is_cuda for each in tower.state()[policy]["model"].values())
    tower.close()
    return tower.weights()[policy][1]


def assert_as_on_one_cpu(weights):
    np.testing.assert_allclose(
        weights, trained(Collectives(torch.device("cpu"))), rtol=1e-3, atol=1e-4
    )


@gpus(1)
def test_a_gpu_learns_what_a_cpu_does():
    assert_as_on_one_cpu(trained(Collectives(torch.device("cuda"))))


def second_tower(device, port):
    if device.type == "cuda":
        torch.cuda.set_device(device)
    join(group := Collectives(device, 1, 2), ("127.0.0.1", port))
    assert_as_on_one_cpu(trained(group))


@pytest.mark.parametrize("kind", [pytest.param("cuda", marks=gpus(2)), "cpu"])
def test_two_towers_learn_what_one_does(kind):
    store = open_store("127.0.0.1", 2)
    other = torch.multiprocessing.get_context("spawn").Process(
        target=second_tower, args=(torch.device(kind, 1 if kind == "cuda" else 0), store.port)
    )
    other.start()
    join(group := Collectives(torch.device(kind, 0), 0, 2), store)
    try:
        assert_as_on_one_cpu(trained(group))
    finally:
        other.join(60)
        other.kill()
        torch.distributed.destroy_process_group()
    assert other.exitcode == 0
