"""The example's one loop, under `torchrun` and under Ray Train."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from ray import tune

from examples import pytorch_loop
from tests.board import Run

SETTINGS = {"env": "CartPole-v1", "steps": 4096, "lr": 3e-3}


def assert_is_one_run_of_two_ranks(folder):
    (file,) = Path(folder).rglob("events.jsonl")
    table = pd.read_csv(file.with_name("progress.csv"))
    assert Run(file.parent).steps("sampling/return_mean") == [0, *table["rl/step"]]
    assert table["rl/step"].tolist()[:2] == [2048, 4096]
    assert table["rl/towers/default_policy/1/entropy"].notna().all()
    assert not table[["rl/health/replica_gap", "rl/health/plugin_faults"]].any(axis=None)
    return table


@pytest.mark.slow
def test_it_learns_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *local, pytorch_loop.__file__], cwd=tmp_path, check=True, timeout=300
    )
    assert assert_is_one_run_of_two_ranks(tmp_path)["rl/sampling/return_mean"].iloc[-1] > 100


def test_under_ray_train_it_needs_no_logdir(cluster, tmp_path):
    result = pytorch_loop.train_with_ray(SETTINGS, str(tmp_path))
    assert_is_one_run_of_two_ranks(result.path)


def without_group(config):
    import torch

    from rl_metrics_plugin import attach

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with attach(model, optimizer=torch.optim.SGD(model.parameters(), 0.01)) as run:
        run.report(10, returns=[2.0 * torch.distributed.get_rank()])


@pytest.mark.matrix
def test_inside_a_tuner_it_needs_no_group_either_and_tune_gets_the_result(cluster, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    is_second_version = not hasattr(TorchTrainer, "as_trainable")

    def trainer(**run):
        return TorchTrainer(without_group, scaling_config=ScalingConfig(num_workers=2), **run)

    def trial(config):
        from ray.tune.integration.ray_train import TuneReportCallback

        run = RunConfig(storage_path=str(tmp_path), callbacks=[TuneReportCallback()])
        trainer(run_config=run).fit()

    run_config = (tune.RunConfig if is_second_version else RunConfig)(storage_path=str(tmp_path))
    (result,) = tune.Tuner(trial if is_second_version else trainer(), run_config=run_config).fit()
    sampling = result.metrics["rl"]["sampling"]
    assert (sampling["episodes"], sampling["return_mean"]) == (2, 1)
    assert len(list(tmp_path.rglob("rl_metrics/progress.csv"))) == 1
