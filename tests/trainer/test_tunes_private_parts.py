from types import SimpleNamespace

from ray.tune import registry

from rl_metrics_plugin.trainer import tune_internals
from tests.trainer.probes import trainer


def test_without_tunes_private_parts_the_trainer_warns_and_trains(monkeypatch, tmp_path, warned):
    monkeypatch.delattr(registry, "_global_registry")
    with trainer() as built:
        assert built.train()["rl"]["step"] > 0
    renamed = SimpleNamespace(iteration=3)
    assert tune_internals.clock_of(renamed) == (3, 0)
    tune_internals.set_clock(renamed, (5, 1.0))
    assert vars(renamed) == {"iteration": 3}
    assert len(warned()) == 3
