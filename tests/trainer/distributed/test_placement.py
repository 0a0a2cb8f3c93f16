"""Where Ray puts towers and samplers that ask for GPUs. Ray needs no card to count one."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch

from rl_metrics_plugin import APPO
from rl_metrics_plugin.trainer.distributed.tower_pool import Placement, share_cards
from rl_metrics_plugin.trainer.learning import collectives

# In a process of its own, since the other tests' cluster has no GPU.
TWO_CARDS = """
import os, ray
from rl_metrics_plugin.trainer.distributed.tower_pool import TowerActor

ray.init(num_cpus=2, num_gpus=2, include_dashboard=False)
towers = [TowerActor.options(num_cpus=0, num_gpus=1).remote() for _ in range(2)]
places = ray.get([tower.locate.remote() for tower in towers])

def in_each(function):
    return ray.get([t.__ray_call__.remote(function, rank) for rank, t in enumerate(towers)])

def visible(tower, rank):
    return os.environ["CUDA_VISIBLE_DEVICES"]

own = in_each(visible)
assert sorted(own) == ["0", "1"], own
cards = ray.get([tower.find_card.remote(rank, *places) for rank, tower in enumerate(towers)])
assert cards == list(map(int, own))
assert in_each(visible) == ["0,1"] * 2
"""


@pytest.mark.ray
def test_towers_get_a_card_each_and_then_see_both():
    done = subprocess.run([sys.executable, "-c", TWO_CARDS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


# The trainer's own pools start the actors. Nothing touches a card until they are told to start.
GPU_SAMPLERS = """
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from rl_metrics_plugin import APPO

ray.init(num_cpus=4, num_gpus=4, include_dashboard=False)
settings = {"env": "CartPole-v1", "num_gpus": 2, "num_workers": 2, "num_gpus_per_env_runner": 0.25}
group = ray.util.placement_group(APPO.default_resource_request(settings).bundles)

@ray.remote
def trial():
    from rl_metrics_plugin.trainer.config import Config
    from rl_metrics_plugin.trainer.defaults import parse_config
    from rl_metrics_plugin.trainer.distributed import sampler_pool, tower_pool
    from rl_metrics_plugin.trainer.learning.tower import TowerSpec

    def cards(actors):
        calls = [each.__ray_call__.remote(lambda _: ray.get_gpu_ids()[0]) for each in actors]
        return ray.get(calls, timeout=120)

    config = parse_config(Config, settings)
    pool = sampler_pool.RemoteSamplerPool(None, config, config.num_workers)
    samplers = [each.actor for each in pool._workers]
    of_samplers = cards(samplers)
    return of_samplers, cards(tower_pool.RemoteTowerPool(TowerSpec.of({}, config, 0),
    config)._actors)

strategy = PlacementGroupSchedulingStrategy(group, 0, placement_group_capture_child_tasks=True)
of_samplers, of_towers = ray.get(trial.options(scheduling_strategy=strategy).remote())
assert len({*of_towers}) == 2 and {*of_towers}.isdisjoint(of_samplers), (of_samplers, of_towers)
"""


@pytest.mark.ray
def test_samplers_that_start_first_take_no_part_of_a_towers_card():
    done = subprocess.run([sys.executable, "-c", GPU_SAMPLERS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_tower_sees_only_the_cards_of_its_own_node(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    places = [Placement("a", ["5"]), Placement("b", ["0"]), Placement("a", ["2"])]
    assert (share_cards(places, 0), os.environ["CUDA_VISIBLE_DEVICES"]) == (1, "2,5")


def test_a_fault_of_the_backend_is_reported_as_one_at_set_up(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    monkeypatch.setattr(collectives, "_NO_TIMEOUT", timedelta(seconds=5))
    with pytest.raises(RuntimeError, match="Tower 0 cannot set up GLOO"):
        collectives.join(
            collectives.Collectives(torch.device("cpu")), collectives.open_store("127.0.0.1", 1)
        )


def test_samplers_ask_for_their_cpus_and_their_share_of_a_gpu():
    config = {"num_workers": 2, "num_cpus_per_env_runner": 3, "num_gpus_per_env_runner": 0.25}
    bundles = APPO.default_resource_request(
        {"env": "CartPole-v1", "num_gpus": 0.5, **config}
    ).bundles
    assert bundles == [{"CPU": 1, "GPU": 0.5}, *[{"CPU": 3, "GPU": 0.25}] * 2]
