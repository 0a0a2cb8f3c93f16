"""A health check of your own, on RLlib's PPO and on the bundled APPO.

See `docs/guides/own-metric-or-check.md`.
"""

from ray import tune

from rl_metrics_plugin import APPO, HealthCheck, default_callbacks


class ShortEpisodes(HealthCheck):
    advice = "The pole falls at once. If that lasts, check the observations."

    def evaluate(self, result):
        length = result["rl/sampling/length_mean"]
        return f"Episodes last only {length:.0f} steps" if length < 200 else None


def train(trainer):
    callbacks = [*default_callbacks(), ShortEpisodes()]
    run = tune.RunConfig(callbacks=callbacks, stop={"training_iteration": 1}, verbose=0)
    config = {"env": "CartPole-v1", "num_env_runners": 0}
    return tune.Tuner(trainer, param_space=config, run_config=run).fit()[0]


if __name__ == "__main__":
    for trainer in ("PPO", APPO):
        print(train(trainer).metrics["rl"]["health"]["checks"]["short_episodes"])
