import pytest

import rl_metrics_plugin

PUBLIC_NAMES = [
    "APPO",
    "CSVLogger",
    "DEFAULT_RULES",
    "DebugHooks",
    "GradientSnapshots",
    "HealthChecks",
    "IMPALA",
    "LearnerInfoBuilder",
    "Metrics",
    "NormalizeStats",
    "Rule",
    "StepZero",
    "TensorBoardLogger",
    "Update",
    "attach",
    "check_train_results",
    "default_callbacks",
    "explain",
    "load_policy",
    "normalize",
    "on_train_result",
    "replay",
]


def test_the_public_names_are_exactly_these():
    assert sorted(rl_metrics_plugin.__all__) == sorted(PUBLIC_NAMES)


@pytest.mark.parametrize("name", [name for name in PUBLIC_NAMES if name != "DEFAULT_RULES"])
def test_a_public_name_gives_the_class_or_function_of_that_name(name):
    assert getattr(rl_metrics_plugin, name).__name__ == name
