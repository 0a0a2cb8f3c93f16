"""Builds Tune's schedulers for an experiment file, with defaults that follow its budget."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from ray.tune.error import TuneError
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, TrialScheduler
from ray.tune.utils import flatten_dict

from rl_metrics_plugin.cli.search_space import Dimension, Search, SearchError
from rl_metrics_plugin.metrics.budget import is_budget

_REDUCTION_FACTOR = 3
_RUNGS = 2  # So a trial is first judged after a ninth of the budget.
_PERTURBATIONS = 10
# A clone goes on from its donor's checkpoint, which other values of these would not fit.
_FIXED = {"model", "observation_filter", "critic_only", "max_sequence_length", "initial_weights"}
_FIXED |= {"env", "env_config", "env_wrappers", "curriculum", "self_play", "opponent"}


class Population(PopulationBasedTraining):
    """Remembers each clone's donor, since the command keeps its checkpoints itself."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.donors: dict[str, str] = {}  # By the names of the trials.

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        """Tune would take the command's queue of trials for a searcher, and refuse it."""
        super().on_trial_add(SimpleNamespace(search_alg=None), trial)  # type: ignore[arg-type]

    def _exploit(self, tune_controller: Any, trial: Trial, trial_to_clone: Trial) -> None:
        self.donors[str(trial.custom_trial_name)] = str(trial_to_clone.custom_trial_name)
        super()._exploit(tune_controller, trial, trial_to_clone)


def new_scheduler(search: Search, stop: Mapping[str, float], metric: str) -> TrialScheduler | None:
    """Raise a `SearchError` if the experiment does not allow one."""
    if search.scheduler is None:
        return None
    clock = next(filter(is_budget, sorted(stop, key=lambda key: key != "rl/step")), None)
    if clock is None:
        raise SearchError(f"{search.scheduler} needs a budget in stop, such as rl/step", "stop")
    shared: dict[str, Any] = {"time_attr": clock, "metric": metric, "mode": "max"}
    if search.scheduler == "asha":
        kind: Any = ASHAScheduler
        defaults = {
            "max_t": stop[clock],
            "grace_period": stop[clock] / _REDUCTION_FACTOR**_RUNGS,
            "reduction_factor": _REDUCTION_FACTOR,
        }
        shared["stop_last_trials"] = False  # The experiment's own stop ends them.
    else:
        kind = Population
        defaults = {"perturbation_interval": stop[clock] / _PERTURBATIONS}
        shared |= {
            "hyperparam_mutations": _mutations(search),
            "custom_explore_fn": lambda config: search.filled(config, search.draw_in(config)),
            "log_config": False,
            "synch": False,
        }
    try:
        scheduler: TrialScheduler = kind(**{**defaults, **search.scheduler_options}, **shared)
    except (TypeError, ValueError, AssertionError, TuneError) as error:
        raise SearchError(f"{search.scheduler}: {error}", "scheduler") from None
    return scheduler


def _mutations(search: Search) -> dict[str, Any]:
    mutations: dict[str, Any] = {}
    for dimension in filter(_may_change, search.dimensions):
        holder = mutations
        for key in dimension.path[:-1]:
            holder = holder.setdefault(key, {})
        is_choice = dimension.kind == "choice"
        holder[dimension.path[-1]] = list(dimension.arguments) if is_choice else dimension.domain
    if not mutations:
        problem = "pbt needs a drawn setting that can change during a run, such as lr"
        raise SearchError(problem, "scheduler")
    return mutations


def _may_change(dimension: Dimension) -> bool:
    is_in_list = any(isinstance(key, int) for key in dimension.path)
    return not is_in_list and _FIXED.isdisjoint(dimension.path)


def recall(scheduler: TrialScheduler | None, name: str, results: Iterable[dict[str, Any]]) -> None:
    """Tell ASHA of a trial that an earlier command has finished, so that its rungs stand."""
    if isinstance(scheduler, ASHAScheduler):
        trial: Any = SimpleNamespace(trial_id=name)
        scheduler.on_trial_add(None, trial)  # type: ignore[arg-type]
        for result in results:
            scheduler.on_trial_result(None, trial, flatten_dict(result))  # type: ignore[arg-type]
