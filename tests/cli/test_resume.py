"""Which checkpoint `--resume` chooses. The stored experiment has recorded only its first one."""

import shutil

import pytest

from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.integrations.tune.stored_experiment import fall_back
from rl_metrics_plugin.trainer import checkpoint
from tests.released.test_released import as_recorded, copy_of

pytestmark = as_recorded


@pytest.fixture
def recorded(tmp_path):
    (folder,) = copy_of("command/IMPALA_CartPole-v1", tmp_path).glob("*/checkpoint_*")
    return folder


def fallbacks_of(recorded):
    return fall_back(Place.of(recorded.parents[1]), checkpoint.read)


def test_nothing_is_said_if_the_newest_checkpoint_is_recorded_and_sound(recorded):
    assert fallbacks_of(recorded) == []


def test_the_first_checkpoint_that_tune_has_not_recorded_is_named(recorded):
    later = [shutil.copytree(recorded, recorded.with_name(f"checkpoint_00000{n}")) for n in (1, 2)]
    (fallback,) = fallbacks_of(recorded)
    assert fallback.problem == f"The run ended before Tune had recorded {later[0]}."
    assert (str(fallback.earlier), fallback.is_stuck) == (str(recorded), False)


def test_the_state_is_left_as_it_is_if_only_an_unrecorded_checkpoint_remains(recorded):
    (state,) = recorded.parents[1].glob("experiment_state-*.json")
    before = state.read_bytes()
    later = recorded.rename(recorded.with_name("checkpoint_000002"))
    (fallback,) = fallbacks_of(recorded)
    assert f"recorded {later}. {recorded} is no checkpoint" in fallback.problem
    assert (fallback.earlier, fallback.is_stuck, state.read_bytes()) == (None, True, before)
