"""An option that the user gave wins over a default, wherever it stands in the list."""

import itertools
import pickle

import pytest

from rl_metrics_plugin import (
    DEFAULT_RULES,
    DebugHooks,
    GradientSnapshots,
    HealthChecks,
    Rule,
    StepZero,
    TensorBoardLogger,
    attach,
    default_callbacks,
)
from rl_metrics_plugin.run.options import merged, options_of
from tests.board import Run
from tests.trainer.probes import trainer

MINE = Rule("non_finite", bool, "skip")


def merged_options(callbacks):
    """Pickle the callbacks first, as Tune does."""
    callbacks = pickle.loads(pickle.dumps(callbacks))
    return merged(list(map(options_of, callbacks)))


@pytest.mark.parametrize(
    ("given", "read", "expected"),
    [
        (StepZero(episodes=3), lambda o: o.step_zero.episodes, 3),
        (StepZero(3), lambda o: (o.step_zero.episodes, o.step_zero.seed), (3, 0)),
        (GradientSnapshots(layer_interval=None), lambda o: o.diagnostics[0]._interval, None),
        (DebugHooks(max_dumps=3), lambda o: o.limits.max_dumps, 3),
        (
            DebugHooks([MINE]),
            lambda o: sorted(map(repr, o.rules)),
            [repr(MINE), repr(DEFAULT_RULES[1])],
        ),
        (
            HealthChecks(kl_spike=2),
            lambda o: [c.threshold for c in o.checks if c.name == "kl_spike"],
            [2],
        ),
        (
            HealthChecks(ignore=["kl_spike"]),
            lambda o: "kl_spike" in [c.name for c in o.checks],
            False,
        ),
        (TensorBoardLogger(stock_tags=False), lambda o: o.tensorboard.stock_tags, False),
    ],
)
def test_a_given_option_wins_in_every_place(given, read, expected):
    defaults = default_callbacks()
    for place in range(len(defaults) + 1):
        callbacks = [*defaults[:place], given, *defaults[place:]]
        assert read(merged_options(callbacks)) == read(merged_options(callbacks * 2)) == expected


def test_options_given_to_several_copies_add_up_in_every_order():
    for order in itertools.permutations([StepZero(), StepZero(seed=5), StepZero(episodes=3)]):
        assert vars(merged_options(order).step_zero) == {
            "episodes": 3,
            "max_steps": 20_000,
            "timeout_s": 30,
            "seed": 5,
        }


def test_of_two_given_values_the_later_wins_even_if_it_is_the_default():
    assert merged_options([StepZero(3), StepZero(10)]).step_zero.episodes == 10


def test_appended_options_take_effect_in_a_run(tmp_path):
    callbacks = [*default_callbacks(), StepZero(episodes=3), TensorBoardLogger(stock_tags=False)]
    with trainer() as built, attach(built, logdir=tmp_path, callbacks=callbacks):
        assert built.train()["rl"]["step_zero"]["random"]["episodes"] == 3
    assert [tag for tag in Run(tmp_path).tags() if tag.startswith("ray/")] == []
