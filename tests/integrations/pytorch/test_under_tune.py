import math
import tempfile
from pathlib import Path

import pytest
import torch
from ray import tune

from rl_metrics_plugin import DebugHooks, NormalizeStats, Rule, attach, explain
from tests.integrations.pytorch.test_loop import batch, network, update
from tests.marks import matrix


def train(config):
    model = network()
    adam, start = torch.optim.Adam(model.parameters()), 2 if tune.get_checkpoint() else 0
    with attach(model, optimizer=adam) as run:
        for step in range(start + 1, 100):
            if step == config.get("crash") and not start:
                raise RuntimeError("planted")
            columns = batch()
            columns["rewards"][0] *= math.nan if step == config.get("nan") else 1
            update(model, adam, columns, run)
            with tempfile.TemporaryDirectory() as folder:
                saved = tune.Checkpoint.from_directory(folder) if step == 2 else None
                run.report(step=step, returns=[step], mine=2 * step, checkpoint=saved)


def fit(tmp_path, config, **options):
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"rl/step": 5}, **options)
    (trial,) = tune.Tuner(train, param_space=config, run_config=run).fit()
    assert trial.error is None
    return trial


def test_the_tuners_rules_stop_the_trial_and_dump_to_its_storage(cluster, tmp_path):
    rule = Rule("mine", lambda update: update.non_finite, ("dump", "stop"))
    trial = fit(tmp_path, {"nan": 3}, callbacks=[DebugHooks([rule])])
    rl = trial.metrics["rl"]
    assert (rl["step"], rl["health"]["rules"], "gradients" in rl) == (3, {"mine": 1}, False)
    assert (trial.metrics["training_iteration"], bool(trial.checkpoint)) == (3, True)
    assert Path(explain(trial.path)[0].dump).is_relative_to(trial.path)


@pytest.mark.parametrize("callbacks", [matrix([]), matrix([NormalizeStats()])])
def test_stop_keys_work_with_or_without_our_callbacks(cluster, tmp_path, callbacks):
    metrics = fit(tmp_path, {}, callbacks=callbacks).metrics
    assert (metrics["rl"]["step"], metrics["mine"]) == (5, 10)
    assert ("gradients" in metrics["rl"]) == (not callbacks)


@pytest.mark.matrix
def test_a_restored_trial_counts_on(cluster, tmp_path):
    retry = tune.FailureConfig(max_failures=1)
    trial = fit(tmp_path, {"crash": 4}, callbacks=[NormalizeStats()], failure_config=retry)
    assert trial.metrics["rl"]["sampling"]["episodes"] == 5
