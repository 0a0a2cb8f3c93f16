"""A metric of your own, on RLlib's PPO and on the bundled APPO.

See `docs/guides/own-metric-or-check.md`.
"""

from ray import tune

from rl_metrics_plugin import APPO, Diagnostic, Metric, default_callbacks


class PushesRight(Diagnostic):
    metrics = (Metric("push_right", "The share of steps at which the cart is pushed right"),)

    def after_backward(self, update):
        return {"push_right": update.transitions["actions"].float().mean()}


def train(trainer):
    callbacks = [*default_callbacks(), PushesRight()]
    run = tune.RunConfig(callbacks=callbacks, stop={"training_iteration": 1}, verbose=0)
    config = {"env": "CartPole-v1", "num_env_runners": 0}
    return tune.Tuner(trainer, param_space=config, run_config=run).fit()[0]


if __name__ == "__main__":
    for trainer in ("PPO", APPO):
        print(train(trainer).metrics["rl"]["diagnostics"])
