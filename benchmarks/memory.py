"""Each process's memory early in a run, and ten times later: `python -m benchmarks.memory`.

An iteration is one update, so that whatever is kept for each result or update shows soonest.
"""

import tempfile

import psutil
import ray
from ray import tune

from rl_metrics_plugin import IMPALA, default_callbacks

EARLY = 150


class Memory(tune.Callback):
    def on_trial_result(self, result, **_):
        if result["training_iteration"] in (EARLY, 10 * EARLY):
            driver = psutil.Process()
            named = {"driver": driver, "trial": psutil.Process(result["pid"])}
            for child in driver.children(recursive=True):
                if "SamplerActor" in "".join(child.cmdline()[:1]):
                    named["sampler"] = child
                elif child.name() in ("raylet", "gcs_server"):
                    named[child.name()] = child
            sizes = (
                f"{name} {each.memory_full_info().uss / 1e6:.1f}" for name, each in named.items()
            )
            print(f"MB after {result['training_iteration']:,} iterations: {', '.join(sizes)}")


def main() -> None:
    ray.init(num_cpus=2, include_dashboard=False)
    with tempfile.TemporaryDirectory() as folder:
        run = tune.RunConfig(
            callbacks=[*default_callbacks(), Memory()],
            stop={"training_iteration": 10 * EARLY},
            storage_path=folder,
            verbose=0,
        )
        config = {"env": "CartPole-v1", "min_sample_timesteps_per_iteration": 0, "seed": 0}
        tune.Tuner(IMPALA, param_space=config, run_config=run).fit()


if __name__ == "__main__":
    main()
