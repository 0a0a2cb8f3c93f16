"""No scheduler or searcher ranks a trial by the NaN that stands for "no episode yet"."""

import math
import pickle

import pytest
from ray import tune
from ray.tune import schedulers

from rl_metrics_plugin import NormalizeStats
from tests.experiments import fit
from tests.marks import matrix

METRIC = "rl/sampling/return_mean"


class Late(tune.Trainable):
    """Its return is `score`. The best trial's first episode ends only in its third iteration."""

    def step(self):
        score = self.config["score"]
        has_ended = score < 9 or self.iteration >= 2
        return {
            "episode_reward_mean": score if has_ended else math.nan,
            "episodes_total": int(has_ended),
            "timesteps_this_iter": 10,
        }

    def save_checkpoint(self, folder):
        return {}

    def load_checkpoint(self, state):
        pass

    def reset_config(self, config):
        return True


class Listed(tune.search.Searcher):
    """Suggests the best trial last, and keeps the scores that it is shown."""

    def __init__(self):
        super().__init__()
        self.scores, self.shown = [2, 3, 1, 9], []

    def suggest(self, trial_id):
        return {"score": self.scores.pop(0)} if self.scores else self.FINISHED

    def on_trial_result(self, trial_id, result):
        self.shown.append(result[METRIC])

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass

    def save(self, path):
        with open(path, "wb") as file:
            pickle.dump(vars(self), file)


BY_ITERATION = {"time_attr": "training_iteration"}


@pytest.mark.parametrize(
    ("scheduler", "at_once"),
    [
        (schedulers.MedianStoppingRule(**BY_ITERATION, grace_period=1, min_samples_required=2), 1),
        matrix(schedulers.ASHAScheduler(max_t=6, reduction_factor=2), 1),
        matrix(schedulers.HyperBandScheduler(max_t=6), 4),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_best_trial_is_kept_though_it_scores_late(cluster, tmp_path, scheduler, at_once):
    searcher = Listed()
    config = tune.TuneConfig(
        metric=METRIC,
        mode="max",
        scheduler=scheduler,
        search_alg=searcher,
        num_samples=4,
        max_concurrent_trials=at_once,
        reuse_actors=True,
    )
    stop = {"training_iteration": 6}
    grid = fit(
        Late, {"x": 0}, tmp_path, callbacks=[NormalizeStats()], tune_config=config, stop=stop
    )
    assert (grid[3].metrics["training_iteration"], grid[3].config["score"]) == (6, 9)
    assert 9 in searcher.shown
    assert not any(map(math.isnan, searcher.shown))


@pytest.mark.matrix
def test_pbt_does_not_replace_the_best_trial_though_it_scores_late(cluster, tmp_path):
    """Tune allows no searcher beside PBT, so a grid gives the scores."""
    scheduler = schedulers.PopulationBasedTraining(
        **BY_ITERATION, perturbation_interval=1, hyperparam_mutations={"x": [0, 1]}
    )
    config = tune.TuneConfig(metric=METRIC, mode="max", scheduler=scheduler, reuse_actors=True)
    space, stop = {"x": 0, "score": tune.grid_search([2, 3, 1, 9])}, {"training_iteration": 6}
    grid = fit(Late, space, tmp_path, callbacks=[NormalizeStats()], tune_config=config, stop=stop)
    assert (grid[3].metrics["training_iteration"], grid[3].config["score"]) == (6, 9)
