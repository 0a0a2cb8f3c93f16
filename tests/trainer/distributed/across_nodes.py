"""A run on four nodes, of which one is removed: `python -m tests.trainer.across_nodes FOLDER`."""

import os
import sys
import threading
import time
from pathlib import Path

from examples.local_only import keep_ray_local

keep_ray_local()
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import gymnasium as gym  # noqa: E402
import ray  # noqa: E402
from ray import tune  # noqa: E402
from ray.cluster_utils import Cluster  # noqa: E402

from rl_metrics_plugin import IMPALA, Rule, default_callbacks  # noqa: E402

folder = Path(sys.argv[1])


def sign(kind):
    (folder / kind).mkdir(exist_ok=True)
    (folder / kind / ray.get_runtime_context().get_node_id()).touch()


def cartpole(context):
    if context.worker_index:
        sign("samplers")
    return gym.make("CartPole-v1")


def remove_a_node(cluster):
    """Once the run has a checkpoint: a node with a sampler. The others have just enough room."""
    while not list(folder.glob("run/*/checkpoint_000001")):
        time.sleep(0.1)
    node = next(n for n in cluster.worker_nodes if (folder / "samplers" / n.node_id).exists())
    cluster.remove_node(node, allow_graceful=False)
    (folder / "removed").write_text(node.node_id)


def has_recovered(trial_id, result):
    replaced = result["rl"]["health"]["sampler_restarts"] > 0
    restored = result["iterations_since_restore"] < result["training_iteration"]
    return (replaced or restored) and (folder / "removed").exists()


def main():
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"num_cpus": 1, "include_dashboard": False, "_system_config": quick}
    cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
    try:
        for _ in range(3):
            cluster.add_node(num_cpus=2)
        threading.Thread(target=remove_a_node, args=[cluster], daemon=True).start()
        rules = [
            Rule("sign", lambda u: u.number == 1, lambda u: sign("towers")),
            Rule("dump", lambda u: (u.number, u.tower) == (1, 1), "dump"),
        ]
        run = tune.RunConfig(
            name="run",
            storage_path=str(folder),
            callbacks=default_callbacks(rules=rules),
            stop=has_recovered,
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
            failure_config=tune.FailureConfig(max_failures=3),
            verbose=0,
        )
        config = {"env": cartpole, "num_workers": 2, "num_gpus": 2, "_fake_gpus": True}
        (trial,) = tune.Tuner(IMPALA, param_space=config, run_config=run).fit()
        assert trial.error is None
        (folder / "iterations").write_text(str(trial.metrics["training_iteration"]))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
