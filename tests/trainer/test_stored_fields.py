import dataclasses
import pickle
from types import SimpleNamespace

import pytest
from ray.tune import registry

from rl_metrics_plugin import ConsoleLogger, Metrics, default_callbacks, on_train_result
from rl_metrics_plugin.common.stored_fields import StoredFields
from rl_metrics_plugin.dumps.columns import Suspect
from rl_metrics_plugin.dumps.format import STORED_DUMP, STORED_SUSPECT, Dump
from rl_metrics_plugin.health.history import STORED_HISTORY, RunHistory
from rl_metrics_plugin.metrics.episodes import Episode
from rl_metrics_plugin.trainer import stored_fields, tune_internals
from rl_metrics_plugin.trainer.config import APPOConfig, Config, ModelConfig
from rl_metrics_plugin.trainer.data.fragment import Fragment
from rl_metrics_plugin.trainer.learning.minibatches import Minibatch
from rl_metrics_plugin.trainer.progress import Progress
from rl_metrics_plugin.trainer.settings import ConfigError
from tests import recorded
from tests.trainer.probes import trainer

CODE = {
    "env",
    "env_wrappers",
    "given",
    "env_config",
    "model",
    "after_train_step",
    "policy_mapping_fn",
    *(
        "evaluation_config",
        "record_video",
        "keep_best_checkpoint",
        "from_checkpoint",
    ),  # No update's.
}


@pytest.mark.parametrize(
    ("kind", "table", "left_out"),
    [
        (ModelConfig, stored_fields.MODEL_CONFIG, set()),
        (Progress, stored_fields.PROGRESS, set()),
        (Episode, stored_fields.EPISODE, set()),
        (Fragment, stored_fields.COLUMNS, {"observations"}),
        (Minibatch, stored_fields.MINIBATCH_COLUMNS, {"observations"}),
        (Config, stored_fields.IMPALA_SETTINGS, CODE),
        (APPOConfig, stored_fields.APPO_SETTINGS, CODE),
        (Dump, STORED_DUMP, set()),
        (Suspect, STORED_SUSPECT, set()),
        (RunHistory, STORED_HISTORY, set()),
    ],
)
def test_each_field_of_a_stored_class_is_in_its_table(kind, table, left_out):
    fields = {field.name for field in dataclasses.fields(kind)}
    assert set(table.attributes.values()) == fields - left_out


def test_a_renamed_attribute_keeps_its_stored_name():
    table = StoredFields("steps", steps="sampled_steps")
    assert table.write(SimpleNamespace(sampled_steps=3)) == {"steps": 3}
    assert table.read({"steps": 3}) == {"sampled_steps": 3}


def test_new_pickles_name_no_private_module():
    metrics = Metrics.from_result(recorded.results("ray2.61.0_new_ppo_default")[-1])
    stored = [*default_callbacks(), ConsoleLogger(), on_train_result, metrics, ConfigError("no")]
    assert b"rl_metrics_plugin." not in pickle.dumps(stored)
    assert pickle.loads(pickle.dumps(metrics)) == metrics


def test_without_tunes_private_parts_the_trainer_warns_and_trains(monkeypatch, tmp_path, warned):
    monkeypatch.delattr(registry, "_global_registry")
    with trainer() as built:
        assert built.train()["rl"]["step"] > 0
    renamed = SimpleNamespace(iteration=3)
    assert tune_internals.clock_of(renamed) == (3, 0)
    tune_internals.set_clock(renamed, (5, 1.0))
    assert vars(renamed) == {"iteration": 3}
    assert len(warned()) == 3
