import doctest
import inspect
import pickle
import re

import pytest

import rl_metrics_plugin
from rl_metrics_plugin import ConsoleLogger, Metrics, default_callbacks, on_train_result
from rl_metrics_plugin.trainer.config import ConfigError
from tests import recorded

PUBLIC_NAMES = [
    "APPO",
    "Alerts",
    "Audit",
    "CSVLogger",
    "ConsoleLogger",
    "DEFAULT_RULES",
    "DebugHooks",
    "Diagnostic",
    "Event",
    "GradientSnapshots",
    "HealthCheck",
    "HealthChecks",
    "IMPALA",
    "JudgeBy",
    "LearnerInfoBuilder",
    "Logger",
    "Metric",
    "Metrics",
    "NormalizeStats",
    "Plasticity",
    "Rollback",
    "Rule",
    "StallWatchdog",
    "StepZero",
    "TensorBoardLogger",
    "Update",
    "attach",
    "check_env",
    "check_train_results",
    "default_callbacks",
    "explain",
    "load_policy",
    "load_runs",
    "normalize",
    "on_train_result",
    "replay",
]
DEFINITIONS = [name for name in PUBLIC_NAMES if name != "DEFAULT_RULES"]


def test_the_public_names_are_exactly_these():
    assert sorted(rl_metrics_plugin.__all__) == sorted(PUBLIC_NAMES)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_public_name_gives_the_class_or_function_of_that_name(name):
    assert getattr(rl_metrics_plugin, name).__name__ == name


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_public_name_pickles_under_its_public_path(name):
    assert pickle.dumps(getattr(rl_metrics_plugin, name), 0).startswith(b"crl_metrics_plugin\n")


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_docstring_documents_each_argument(name):
    definition = getattr(rl_metrics_plugin, name)
    is_trainer = name in ("APPO", "IMPALA")  # Their other arguments are Tune's own.
    arguments = ["config"] if is_trainer else inspect.signature(definition).parameters
    documented = re.findall(r"^ +\**(\w+): ", definition.__doc__, re.MULTILINE)
    assert set(arguments) <= set(documented)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {public: getattr(rl_metrics_plugin, public) for public in PUBLIC_NAMES}
    example = doctest.DocTestParser().get_doctest(scope[name].__doc__, scope, name, None, None)
    assert example.examples
    assert doctest.DocTestRunner().run(example).failed == 0


def test_new_pickles_name_no_private_module():
    metrics = Metrics.from_result(recorded.results("ray2.61.0_new_ppo_default")[-1])
    stored = [*default_callbacks(), ConsoleLogger(), on_train_result, metrics, ConfigError("no")]
    assert b"rl_metrics_plugin." not in pickle.dumps(stored)
    assert pickle.loads(pickle.dumps(metrics)) == metrics
