"""IMPALA and APPO as Tune trainables."""

import functools
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import tune

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.public import public

from . import checkpoint, tune_internals
from .config import APPOConfig, Config, settings_without_effect
from .defaults import as_earlier_run, parse_config
from .distributed import resources
from .envs.source import EnvSource, find_spec, find_wrapper
from .loop import TrainingLoop
from .models.policy_mapping import find_policies
from .progress import with_all_policies

_driver_faults = Faults()


class Trainer(tune.Trainable):
    """What `IMPALA` and `APPO` share: it answers Tune's calls with a `TrainingLoop`."""

    _algorithm: ClassVar[str]
    _config_class: ClassVar[type[Config]]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """Ask for a trial's resources. This runs on the driver, so a wrong setting fails early."""
        parsed = parse_config(cls._config_class, config)
        if ray.is_initialized() and (problem := resources.missing_gpus(parsed)):
            _driver_faults.report(f"{problem} Until the cluster has grown, the trial waits.")
        return tune.PlacementGroupFactory(resources.bundles(parsed))

    def setup(self, config: dict[str, Any]) -> None:
        # `config` is a deep copy, in which a bound `after_train_step` would report to a copy.
        parsed = parse_config(self._config_class, self.config)
        self._faults = Faults()
        for message in settings_without_effect(parsed):
            self._faults.report(message)
        if "num_data_loader_buffers" in self.config:
            self._faults.report(
                "num_data_loader_buffers is deprecated: use num_multi_gpu_tower_stacks."
            )
        self._loop = TrainingLoop(parsed, env_source(parsed))

    def step(self) -> dict[str, Any]:
        config, result = self._loop.config, self._loop.iterate()
        if config.evaluation_interval:
            is_due = (self.iteration + 1) % config.evaluation_interval == 0
            if is_due and self._loop.evaluate() < config.evaluation_duration:
                self._faults.report(
                    "An evaluation reached evaluation_sample_timeout_s before all of its episodes"
                    " had ended. Unfinished episodes do not count."
                )
            latest = self._loop.progress.evaluation
            result["rl"]["evaluation"] = with_all_policies(list(self._loop.models), latest)
        return result

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        own = {"algorithm": self._algorithm, "clock": tune_internals.clock_of(self)}
        checkpoint.write(Path(checkpoint_dir), {**own, **self._loop.state()})

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        saved = checkpoint.read(Path(checkpoint_dir))
        if saved["algorithm"] != self._algorithm:
            raise ValueError(f"{checkpoint_dir} is of {saved['algorithm']}, not {self._algorithm}.")
        is_earlier_run = saved.get("is_earlier_run", saved["format_version"] == 1)
        loop = self._loop
        if is_earlier_run != loop.config.is_earlier_run:  # Other defaults build another model.
            config = parse_config(self._config_class, self.config)
            config = as_earlier_run(config) if is_earlier_run else config
            checkpoint.check_policies(saved["policies"], find_policies(config, loop.env).models)
            loop.close()
            self._loop = TrainingLoop(config, env_source(config))
        self._loop.load_state(saved)
        if self.iteration == 0:  # Given only a path, Tune does not know how far the run was.
            tune_internals.set_clock(self, saved["clock"])

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.config = new_config
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        self._loop.close()


@public
class IMPALA(Trainer):
    """Trains with IMPALA (Espeholt et al. 2018), under a Tuner or in a loop of your own.

    Args:
        config: The settings, under RLlib's names. Only `env` is required. The manual's page on
            settings lists them.

    Example:
        >>> trainer = IMPALA(config={"env": "CartPole-v1", "num_workers": 0})
        >>> result = trainer.train()
        >>> trainer.stop()
    """

    _name = "rl_metrics_IMPALA"  # Tune registers a class by name, and RLlib has this one's.
    _algorithm = "IMPALA"
    _config_class = Config


@public
class APPO(Trainer):
    """Trains with APPO (IMPACT, Luo et al. 2020), under a Tuner or in a loop of your own.

    Args:
        config: The settings, under RLlib's names. Only `env` is required. The manual's page on
            settings lists them.

    Example:
        >>> from ray import tune
        >>> run = tune.RunConfig(stop={"rl/step": 100_000}, callbacks=default_callbacks())
        >>> tuner = tune.Tuner(APPO, param_space={"env": "CartPole-v1"}, run_config=run)
    """

    _name = "rl_metrics_APPO"
    _algorithm = "APPO"
    _config_class = APPOConfig


def env_source(config: Config) -> EnvSource:
    """Resolve the `env` setting. A name from `tune.register_env` goes before a gymnasium id."""
    creator = config.env
    if isinstance(creator, str):
        creator = tune_internals.registered_env(creator) or find_spec(creator)
    wrappers = [
        functools.partial(find_wrapper(name), **kwargs)
        for name, kwargs in config.env_wrappers or ()
    ]
    return EnvSource(creator, config.env_config or {}, wrappers=wrappers)
