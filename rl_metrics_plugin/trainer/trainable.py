"""IMPALA and APPO as Tune trainables."""

import time
from collections.abc import Mapping
from typing import Any, ClassVar

import ray
from ray import tune

from rl_metrics_plugin.common.codec import as_plain
from rl_metrics_plugin.common.extension import public
from rl_metrics_plugin.common.faults import Faults
from rl_metrics_plugin.common.secrets import masked
from rl_metrics_plugin.health.goal import STAGE, Goal, within_episodes
from rl_metrics_plugin.metrics.episodes import no_episodes
from rl_metrics_plugin.metrics.record import Video
from rl_metrics_plugin.trainer import checkpoint, tune_internals
from rl_metrics_plugin.trainer.best_checkpoint import BestCheckpoint, find_checkpoint, task_of
from rl_metrics_plugin.trainer.config import APPOConfig, Config
from rl_metrics_plugin.trainer.defaults import for_checkpoint, parse_config, translated
from rl_metrics_plugin.trainer.distributed.resources import bundles, missing_gpus
from rl_metrics_plugin.trainer.envs.source import EnvSource, env_source
from rl_metrics_plugin.trainer.from_rllib import note
from rl_metrics_plugin.trainer.loop import TrainingLoop
from rl_metrics_plugin.trainer.models.model import ModelSpec
from rl_metrics_plugin.trainer.progress import RECENT_EPISODES
from rl_metrics_plugin.trainer.setting_relations import settings_without_effect
from rl_metrics_plugin.updates.tensors import has_blown_up

_SCORING_SHARE = 0.05  # Of the time spent training.
_NO_BEST = "The best checkpoint is not kept"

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
        if cls._tells_translation and (message := note(translated(config, cls._config_class))):
            _driver_faults.report(message)
        if ray.is_initialized() and (problem := missing_gpus(parsed)):
            _driver_faults.report(f"{problem} Until the cluster has grown, the trial waits.")
        return tune.PlacementGroupFactory(bundles(parsed))

    def setup(self, config: dict[str, Any]) -> None:
        # `config` is a deep copy, in which a bound `after_train_step` would report to a copy.
        parsed = parse_config(self._config_class, self.config)
        translation = translated(self.config, self._config_class)
        self._faults = Faults()
        self._settings = masked(as_plain(translation.values))
        self._earlier_settings: dict[str, Any] = {}
        self._scoring_credit_s = 0.0
        self._goal = Goal()  # A monitor sets these two.
        self._marked_stage: str | None = None
        if self.trial_id == "default" and (
            message := note(translation)
        ):  # Else the driver has said it.
            self._faults.report(message)
        self._loop = TrainingLoop(parsed, resolve_env(parsed))
        if not translation.is_complete:
            for message in settings_without_effect(parsed, plays_matches=bool(self._loop.league)):
                self._faults.report(message)
        if self._loop.game and self._loop.game.has_fixed_winner:
            self._faults.report(
                "self_play judges the run by who earns most, and this may be no contest: in random"
                " play that was always the same agent, while the sum of the returns varied. If the"
                " agents cooperate, leave self_play out."
            )
        self._videos: list[Video] = []  # Until a monitor takes them.
        self._best: BestCheckpoint | None = None
        self._starts_from_checkpoint = False
        self._start_error: Exception | None = None
        if parsed.from_checkpoint is not None:
            self._start_from(parsed.from_checkpoint)

    def _start_from(self, location: Any) -> None:
        try:
            found = find_checkpoint(location, faults=self._faults)
            is_same_task = task_of(found.settings()) == task_of(self._settings)
            has_same_stages = is_same_task and _goes_on(found.settings(), self._settings)
            forgotten = {} if has_same_stages else {"curriculum": None, "league": None}
            self._load(found.contents | forgotten, str(found.place))
            progress = self._loop.progress
            progress.evaluation = no_episodes()  # The earlier run may have evaluated otherwise.
            if not has_same_stages:
                progress.recent.clear()
        except (OSError, ValueError) as error:
            if self.trial_id == "default":
                self.cleanup()
                raise
            self._start_error = error  # Tune may be about to restore a checkpoint of this trial.
        else:
            self._starts_from_checkpoint = True
            self._start_clock = found.contents["clock"]
            if found.choice:
                self._faults.warn(found.choice)

    def step(self) -> dict[str, Any]:
        if self._start_error:
            raise self._start_error
        if self._starts_from_checkpoint and self.iteration == 0:  # Tune has reused this actor.
            tune_internals.set_clock(self, self._start_clock)
        self._starts_from_checkpoint = False
        if self.iteration == 0:
            self._film()
        loop = self._loop
        loop.begin_next_stage()
        if self._is_evaluation_due():
            loop.begin_evaluation()
        started = time.monotonic()
        result = loop.iterate()
        if loop.curriculum:
            result[STAGE] = loop.curriculum.index + 1
        loop.judged_metric = within_episodes(self._goal.metric or "")
        loop.enter_stage(self._marked_stage or self._goal.stage_in(result))
        self._scoring_credit_s += _SCORING_SHARE * (time.monotonic() - started)

        evaluates = bool(loop.config.evaluation_interval or loop.league)
        is_due = self._is_evaluation_due()
        if is_due:
            self._evaluate()
        if evaluates:
            result["rl"]["evaluation"] = loop.latest_evaluation()
        if (is_due or not evaluates) and self._scoring_credit_s >= 0:
            self._score()
        if loop.curriculum:
            has_whole_window = len(loop.progress.recent) == RECENT_EPISODES
            if loop.curriculum.judge(result, has_whole_window=has_whole_window):
                result["done"] = True
        iteration, seconds = tune_internals.clock_of(self)
        self._keep_if_best((iteration + 1, seconds))  # Tune has yet to count this step.
        return result

    def _is_evaluation_due(self) -> bool:
        loop = self._loop
        if interval := loop.config.evaluation_interval:
            return bool((self.iteration + 1) % interval == 0)
        return loop.league is not None and loop.progress.steps >= loop.league.next_match_step

    def _evaluate(self) -> None:
        if self._loop.evaluate().has_timed_out:
            self._faults.report(
                "An evaluation reached evaluation_sample_timeout_s before all of its episodes had"
                " ended. Those that were cut short count with their return so far."
            )
        self._film()

    def _film(self) -> None:
        if self._loop.config.record_video:
            with self._faults.guard("No video is recorded"):
                self._videos[:] = [*self._videos[-1:], self._loop.film()]

    def _score(self) -> None:
        """Score the current weights, if the best are wanted and training has ended an episode."""
        loop = self._loop
        if loop.score or not loop.config.keep_best_checkpoint or not loop.progress.recent:
            return
        started = time.monotonic()
        with self._faults.guard("A checkpoint is not scored, and so cannot become the best"):
            if loop.measure_score().has_timed_out:
                raise TimeoutError("its episodes take longer than evaluation_sample_timeout_s")
        self._scoring_credit_s -= time.monotonic() - started

    def _keep_if_best(self, clock: tuple[int, float]) -> None:
        score = self._loop.score
        if score is None or not self._keeps_best:
            return
        with self._faults.guard(_NO_BEST):
            best = self._best_checkpoint()
            if best.is_beaten_by(score):
                contents = {**self._contents(), "clock": clock}
                if not has_blown_up(contents["policies"]):
                    best.replace(score, self._loop.progress.steps, checkpoint.encode(contents))

    @property
    def _keeps_best(self) -> bool:
        return self._loop.config.keep_best_checkpoint

    def _best_checkpoint(self) -> BestCheckpoint:
        if self._best is None:
            self._best = BestCheckpoint(tune_internals.trial_folder(self))
        return self._best

    def _contents(self) -> dict[str, Any]:
        return {
            "algorithm": self._algorithm,
            "clock": tune_internals.clock_of(self),
            "settings": self._settings,
            "earlier_settings": self._earlier_settings,
            **self._loop.state(),
        }

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._score()
        self._keep_if_best(tune_internals.clock_of(self))
        checkpoint.write(checkpoint_dir, self._contents())
        if self._best:
            self._best.note_checkpoint()

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        self._load(checkpoint.read(checkpoint_dir), checkpoint_dir)
        self._starts_from_checkpoint = False
        self._start_error = None
        if self._keeps_best:
            with self._faults.guard(_NO_BEST):
                self._best_checkpoint().go_back_to(self._loop.progress.steps)

    def _load(self, saved: dict[str, Any], name: str) -> None:
        if saved["algorithm"] != self._algorithm:
            raise ValueError(f"{name} is of {saved['algorithm']}, not {self._algorithm}.")
        loop = self._loop
        config = for_checkpoint(parse_config(self._config_class, self.config), saved)
        models = checkpoint.specs_to_go_on(saved["policies"], loop.models, config)
        kept = saved["earlier_settings"]
        has_same_settings = all(
            getattr(config, name) == getattr(loop.config, name) for name in kept
        )
        if not has_same_settings or any(_differ(models[p], loop.models[p]) for p in models):
            loop.close()
            self._loop = TrainingLoop(config, resolve_env(config), models)
        self._loop.load_state(saved)
        self._earlier_settings = kept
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


def resolve_env(config: Config) -> EnvSource:
    """Resolve the `env` setting, which under Tune may be a name from `tune.register_env`."""
    return env_source(config, tune_internals.registered_env)


def _differ(first: ModelSpec, second: ModelSpec) -> bool:
    names = "architecture", "scale_observations", "obeys_masks"
    return any(getattr(first, name) != getattr(second, name) for name in names)


def _goes_on(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> bool:
    """Whether the later settings have all stages of the earlier curriculum, and perhaps more."""
    before, after = (
        [stage.get("env_config") for stage in settings.get("curriculum") or [{}]]
        for settings in (earlier, later)
    )
    return after[: len(before)] == before
