"""What `check` prints, and the quick check with which `train` begins."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from rl_metrics_plugin.cli.experiment_file import Experiment
from rl_metrics_plugin.cli.terminal import say
from rl_metrics_plugin.environments import checker
from rl_metrics_plugin.trainer.envs.check import EnvFinding, check_env
from rl_metrics_plugin.trainer.envs.source import env_source

_MOST_TASKS = 4


def check_one(env: str, env_config: Mapping[str, Any], seconds: float, *, as_json: bool) -> bool:
    """Check an environment, and return whether it has passed."""
    sys.path.append(os.getcwd())  # Where `python train.py` would find the user's modules.
    with redirect_stdout(sys.stderr):  # What the environment prints is no part of the report.
        report = check_env(env, env_config, seconds=seconds)
    if as_json:
        fields = {
            "findings": [vars(finding) for finding in report],
            "steps": report.steps,
            "episodes": report.episodes,
            "not_checked": report.not_checked,
        }
        say(json.dumps(fields, indent=2))
    else:
        say(str(report))
    return report.passed


def check_before_training(experiment: Experiment) -> None:
    """Play each of an experiment's environments briefly, and print what is wrong with them."""
    tasks = {
        repr((each.env, each.env_config, each.env_wrappers)): each for each in experiment.configs
    }
    for config in list(tasks.values())[:_MOST_TASKS]:
        outcome = checker.check(env_source(config).build_one, checker.QUICK)
        for violation in outcome.violations:
            if violation.is_certain:
                say(f"{experiment.name}: {EnvFinding.of(violation)}", err=True)
