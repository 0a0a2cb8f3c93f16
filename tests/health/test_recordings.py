"""The checks on the recorded runs of the health benchmark."""

import pytest

from benchmarks.health.cases import SPLITS
from benchmarks.health.replay import replay
from examples.broken_runs import BROKEN
from rl_metrics_plugin.health.checks import BUILT_IN
from tests.health.test_finite_faults import PLANTED


@pytest.fixture(scope="module")
def outcomes():
    return {split: [replay(case) for case in cases] for split, cases in SPLITS.items()}


@pytest.mark.parametrize("split", SPLITS)
def test_the_checks_spare_sound_runs_and_name_the_causes_of_broken_ones(outcomes, split):
    sound = [each for each in outcomes[split] if not each.case.causes]
    broken = [each for each in outcomes[split] if each.case.causes]
    assert sum(each.has_warned for each in sound) <= len(sound) / 20
    assert sum(each.has_warned for each in broken) >= 0.9 * len(broken)
    assert sum(each.names_the_cause for each in broken) >= 0.75 * len(broken)


def test_the_only_note_on_a_sound_run_is_that_its_environment_is_slow(outcomes):
    sound = [each for split in outcomes.values() for each in split if not each.case.causes]
    assert {(each.case.name, *each.notes) for each in sound if each.notes} == {
        ("BipedalWalker-v3-impala-sound", "learner_starved"),
        ("Humanoid-v5-impala-sound", "learner_starved"),
    }


def test_every_check_fires_on_a_recorded_or_a_live_broken_run(outcomes):
    fired = {check for split in outcomes.values() for each in split for check in each.checks}
    fired |= {*BROKEN, *PLANTED}
    # That one needs several processes, and fires in `tests/integrations/pytorch/test_ranks.py`.
    assert {check.name for check in BUILT_IN} - fired == {"replicas_differ"}
