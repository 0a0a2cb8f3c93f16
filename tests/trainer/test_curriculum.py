from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from rl_metrics_plugin import APPO, attach
from rl_metrics_plugin.cli.train import summary
from rl_metrics_plugin.health.goal import Goal
from rl_metrics_plugin.run.monitor import RunMonitor
from rl_metrics_plugin.run.options import HealthOptions, Options
from rl_metrics_plugin.trainer.best_checkpoint import find_checkpoint
from tests.cli.test_policies import evaluated
from tests.stored.files import reported
from tests.test_docs import blocks_of
from tests.trainer.probes import TINY, Chain, trainer

STAGES = [
    {"env_config": {"rewards": [10]}, "until": {"return_mean": 10}},
    {"env_config": {"rewards": [1] * 5}, "until": {"length_mean": {"below": 5}, "step": 1500}},
    {"env_config": {"rewards": [1, 1]}, "until": {"return_mean": 2}},
]
CHAIN = {"env": Chain, "env_config": {"blind": True}, "curriculum": STAGES}


def test_stages_change_the_environment_and_the_last_one_ends_the_run(tmp_path, warned):
    with trainer(**CHAIN) as built, attach(built, logdir=tmp_path):
        results = [built.train()]
        while not results[-1]["done"]:
            results.append(built.train())
    seen = [(result["stage"], result["rl"]["sampling"]["return_mean"]) for result in results]
    assert list(dict.fromkeys(seen)) == [(1, 10), (2, 5), (3, 2)]
    assert [stage for stage, _ in seen].count(1) == 1
    in_second = [result["rl"]["step"] for result in results if result["stage"] == 2]
    assert in_second[-2] < 1500 <= in_second[-1]
    report = reported(tmp_path)
    assert (len(report["stages"]), report["random"]) == (2, None)
    assert [each for each in warned() if "return_fell" in each] == []


def test_a_stage_is_not_passed_on_its_first_few_episodes():
    stages = [{"env_config": {"rewards": [1] * 9}, "until": {"return_mean": 9}}, {}]
    with trainer(**{**CHAIN, "curriculum": stages}) as built:
        results = [built.train() for _ in range(6)]
    in_first = [each["rl"]["sampling"]["episodes"] for each in results if each["stage"] == 1]
    assert in_first[-2] < 100 <= in_first[-1]


def test_a_restore_evaluate_and_the_best_checkpoint_keep_to_the_stage(tmp_path):
    with trainer(**CHAIN, keep_best_checkpoint=False, evaluation_interval=1) as built:
        for name in ("passed", "second"):
            built.train()
            built.save(str(tmp_path / name))
    for name in ("passed", "second"):
        with trainer(**CHAIN) as restored:
            restored.restore(str(tmp_path / name))
            result = restored.train()
        assert (result["stage"], result["rl"]["sampling"]["return_mean"]) == (2, 5)
    assert find_checkpoint(tmp_path).place.name == "second"
    assert evaluated(tmp_path / "passed")["return_mean"] == 10
    assert evaluated(tmp_path)["return_mean"] == 5
    other = [{"env_config": {"rewards": [3]}, "until": {"step": 1e6}}, {}]
    with trainer(**{**CHAIN, "curriculum": other}, from_checkpoint=tmp_path / "second") as anew:
        assert anew.train()["stage"] == 1
    with (
        trainer(**{**CHAIN, "curriculum": STAGES[:1]}) as shorter,
        pytest.raises(ValueError, match="in stage 2, and this curriculum ends with stage 1"),
    ):
        shorter.restore(str(tmp_path / "second"))


def test_an_argument_that_the_first_stage_replaces_gets_a_warning(warned):
    with trainer(**{**CHAIN, "env_config": {"blind": True, "rewards": [7]}}):
        (warning,) = warned()
    assert "env_config.rewards has no effect" in warning


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ({}, "in stage 1, until is missing"),
        ({"untill": {}}, "there is no key 'untill'.*'until'"),
        ({"until": {"distance": 1}}, "write info/distance"),
        ({"until": {"return_mean": "high"}}, "must have a number to reach"),
        ({"until": {"evaluation/return_mean": 1}}, "needs evaluation_interval"),
        (
            {"until": {"step": 1}, "env_config": {"rewards": [1], "blind": False}},
            "Stage 2 .* not fit",
        ),
    ],
)
def test_a_wrong_stage_is_named_before_training(first, message):
    with pytest.raises(ValueError, match=message):
        APPO(config={**TINY, **CHAIN, "curriculum": [first, STAGES[2]]})


def test_a_metric_that_no_episode_reports_gets_a_warning(warned):
    stages = [{"env_config": {"rewards": [1]}, "until": {"info/hight": 1}}, {}]
    with trainer(**{**CHAIN, "curriculum": stages}) as built:
        built.train()
    assert "waits for rl/sampling/info/hight, which no episode reports" in warned()[0]


def test_the_guides_curriculum_changes_gravity():
    (experiment,) = yaml.safe_load(blocks_of("curriculum.md", "yaml")[0]).values()
    stages = experiment["config"]["curriculum"]
    stages[1]["until"]["step"] = stages[0]["until"]["step"] = 1
    with trainer(env=experiment["env"], curriculum=stages) as built:
        gravities = [built.train() and built._loop.env.build_one().unwrapped.g for _ in stages]
    assert gravities == [2, 6, 10]


@pytest.mark.parametrize(
    ("stages", "random"), [([1, 1], "-18.00"), ([5, 5], "-18.00"), ([1, 2], "-"), ([0, 1], "-")]
)
def test_the_first_stages_baseline_is_not_shown_beside_a_later_stages_return(stages, random):
    monitor = RunMonitor(Options(health=HealthOptions()))
    monitor.state.baselines = {"random": {"return_mean": -18, "episodes": 9}}
    for iteration, stage in enumerate(stages, 1):
        result = {"stage": stage, "training_iteration": iteration, "timesteps_total": iteration}
        result["rl"] = {"step": iteration, "sampling": {"return_mean": 3, "episodes": 9}}
        monitor.process(result)
    trial = SimpleNamespace(name="0", status=None, last_result=result)
    with mock.patch("rl_metrics_plugin.cli.train._remarks", return_value=[]):
        row = summary([trial], Goal()).splitlines()[1]
    assert row.split()[5] == random
