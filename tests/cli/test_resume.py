"""Which checkpoint `--resume` chooses. The stored experiment has recorded only its first one."""

import json
import shutil

import pytest

from rl_metrics_plugin.common.storage import Place
from rl_metrics_plugin.integrations.tune import experiment_state, stored_experiment
from rl_metrics_plugin.trainer import checkpoint
from tests.released.test_released import as_recorded, copy_of

pytestmark = as_recorded


@pytest.fixture
def recorded(tmp_path):
    (folder,) = copy_of("command/IMPALA_CartPole-v1", tmp_path).glob("*/checkpoint_*")
    return folder


def fallbacks_of(recorded):
    return stored_experiment.fall_back(Place.of(recorded.parents[1]), checkpoint.read)


def test_nothing_is_said_if_the_newest_checkpoint_is_recorded_and_sound(recorded):
    assert fallbacks_of(recorded) == []


def test_the_first_checkpoint_that_tune_has_not_recorded_is_named(recorded):
    later = [shutil.copytree(recorded, recorded.with_name(f"checkpoint_00000{n}")) for n in (1, 2)]
    (fallback,) = fallbacks_of(recorded)
    assert fallback.problem.startswith(f"The run ended before Tune had recorded {later[0]},")
    assert (str(fallback.earlier), fallback.is_stuck) == (str(recorded), False)


def test_a_trial_with_no_recorded_checkpoint_starts_again(recorded):
    file, state = experiment_state.newest_state(Place.of(recorded.parents[1]))
    ((entry, trial),) = stored_experiment._trials(state)
    trial.storage.current_checkpoint_index = -1
    trial.run_metadata.checkpoint_manager._checkpoint_results.clear()
    entry[:] = trial.get_json_state()
    with file.writing() as stream:
        stream.write(json.dumps(state).encode())
    (fallback,) = fallbacks_of(recorded)
    assert f"had recorded {recorded}," in fallback.problem
    assert (fallback.earlier, fallback.is_stuck) == (None, False)


def test_the_state_is_left_as_it_is_if_only_an_unrecorded_checkpoint_remains(recorded):
    (state,) = recorded.parents[1].glob("experiment_state-*.json")
    before = state.read_bytes()
    later = recorded.rename(recorded.with_name("checkpoint_000002"))
    (fallback,) = fallbacks_of(recorded)
    assert f"recorded {later}, so that is not used. {recorded} is no checkpoint" in fallback.problem
    assert (fallback.earlier, fallback.is_stuck, state.read_bytes()) == (None, True, before)
