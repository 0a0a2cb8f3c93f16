"""IMPALA and APPO as Tune trainables."""

from typing import Any, ClassVar

import ray
from ray import tune

from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.public import public
from rl_metrics_plugin.metrics.artifacts import Video
from rl_metrics_plugin.metrics.episodes import no_episodes

from . import checkpoint, tune_internals
from .checkpoint_search import BestCheckpoint, find, task_of
from .config import APPOConfig, Config, settings_without_effect
from .defaults import as_earlier_run, parse_config, translated
from .distributed import resources
from .envs import source
from .loop import TrainingLoop
from .models.policy_mapping import find_policies
from .progress import with_all_policies
from .rllib_settings.translate import note
from .stored_settings import as_plain

_driver_faults = Faults()


class Trainer(tune.Trainable):
    """What `IMPALA` and `APPO` share: it answers Tune's calls with a `TrainingLoop`."""

    _name: ClassVar[str]
    _algorithm: ClassVar[str]
    _config_class: ClassVar[type[Config]]
    _tells_translation: ClassVar[bool] = True  # The command prints a note of its own.

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """Ask for a trial's resources. This runs on the driver, so a wrong setting fails early."""
        parsed = parse_config(cls._config_class, config)
        if cls._tells_translation and (message := note(translated(config))):
            _driver_faults.report(message)
        if ray.is_initialized() and (problem := resources.missing_gpus(parsed)):
            _driver_faults.report(f"{problem} Until the cluster has grown, the trial waits.")
        return tune.PlacementGroupFactory(resources.bundles(parsed))

    def setup(self, config: dict[str, Any]) -> None:
        # `config` is a deep copy, in which a bound `after_train_step` would report to a copy.
        parsed, draft = parse_config(self._config_class, self.config), translated(self.config)
        self._faults, self._settings = Faults(), as_plain(draft.values)
        if self.trial_id == "default" and (message := note(draft)):  # Else the driver has said it.
            self._faults.report(message)
        for message in () if draft.is_complete else settings_without_effect(parsed):
            self._faults.report(message)
        if "num_data_loader_buffers" in draft.values:
            self._faults.report(
                "num_data_loader_buffers is deprecated: use num_multi_gpu_tower_stacks."
            )
        self._loop = TrainingLoop(parsed, env_source(parsed))
        self._videos: list[Video] = []  # Until a monitor takes them.
        self._best: BestCheckpoint | None = None
        self._starts_from_checkpoint = False
        self._start_error: Exception | None = None
        if parsed.from_checkpoint is not None:
            self._start_from(parsed.from_checkpoint)

    def _start_from(self, location: Any) -> None:
        try:
            found = find(location, faults=self._faults)
            self._load(found.contents, str(found.place))
            progress = self._loop.progress
            progress.evaluation = no_episodes()  # The earlier run may have evaluated otherwise.
            if task_of(found.settings()) != task_of(self._settings):
                progress.recent.clear()
        except (OSError, ValueError) as error:
            if self.trial_id == "default":
                self.cleanup()
                raise
            self._start_error = error  # Tune may be about to restore a checkpoint of this trial.
        else:
            self._starts_from_checkpoint, self._start_clock = True, found.contents["clock"]
            if found.choice:
                self._faults.tell(found.choice)

    def step(self) -> dict[str, Any]:
        if self._start_error:
            raise self._start_error
        if self._starts_from_checkpoint and self.iteration == 0:  # Tune has reused this actor.
            tune_internals.set_clock(self, self._start_clock)
        self._starts_from_checkpoint = False
        config = self._loop.config
        if self.iteration == 0:
            self._film()
        result = self._loop.iterate()
        interval = config.evaluation_interval
        is_due = bool(interval) and (self.iteration + 1) % (interval or 1) == 0
        if is_due:
            if self._loop.evaluate() < config.evaluation_duration:
                self._faults.report(
                    "An evaluation reached evaluation_sample_timeout_s before all of its episodes"
                    " had ended. Unfinished episodes do not count."
                )
            self._film()
        if interval:
            latest = self._loop.progress.evaluation
            result["rl"]["evaluation"] = with_all_policies(list(self._loop.models), latest)
        if config.keep_best_checkpoint and (is_due or not interval):
            with self._faults.guard("The best checkpoint is not kept"):
                self._keep_if_best()
        return result

    def _film(self) -> None:
        if self._loop.config.record_video:
            with self._faults.guard("No video is recorded"):
                self._videos[:] = [*self._videos[-1:], self._loop.film()]

    def _keep_if_best(self) -> None:
        progress, is_evaluated = self._loop.progress, bool(self._loop.config.evaluation_interval)
        if self._best is None:
            folder = tune_internals.trial_folder(self)
            self._best = BestCheckpoint(folder, by_evaluation=is_evaluated)
        if self._best.is_beaten_by(progress):
            iteration, seconds = tune_internals.clock_of(self)  # Tune has yet to count this step.
            self._best.replace(progress, {**self._contents(), "clock": (iteration + 1, seconds)})

    def _contents(self) -> dict[str, Any]:
        own = {"algorithm": self._algorithm, "clock": tune_internals.clock_of(self)}
        return {**own, "settings": self._settings, **self._loop.state()}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        checkpoint.write(checkpoint_dir, self._contents())

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        self._load(checkpoint.read(checkpoint_dir), checkpoint_dir)
        self._starts_from_checkpoint, self._start_error = False, None

    def _load(self, saved: dict[str, Any], name: str) -> None:
        if saved["algorithm"] != self._algorithm:
            raise ValueError(f"{name} is of {saved['algorithm']}, not {self._algorithm}.")
        loop = self._loop
        if checkpoint.is_earlier_run(saved) != loop.config.is_earlier_run:
            config = parse_config(self._config_class, self.config)  # With the other defaults.
            config = as_earlier_run(config) if checkpoint.is_earlier_run(saved) else config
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


def env_source(config: Config) -> source.EnvSource:
    """Resolve the `env` setting, which under Tune may be a name from `tune.register_env`."""
    return source.env_source(config, tune_internals.registered_env)
