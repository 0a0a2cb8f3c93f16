"""Who runs each task, with the best settings that were found for it on two cores."""

from dataclasses import replace

from .runs import Entrant

BATCHED = {"batched_sampling": True, "worker_num_splits": 1, "num_envs_per_worker": 1}
SERIAL = {**BATCHED, "num_workers": 1, "serial_mode": True, "async_rl": False}
# As in the other systems: one update for each batch, at a fixed rate, on raw observations.
ONE_PASS = {
    "num_sgd_iter": 1,
    "lr": 0.003,
    "observation_filter": "NoFilter",
    "scale_rewards": False,
    "standardize_advantages": False,
    "max_sample_requests_in_flight_per_worker": 2,
    "learner_queue_size": 2,
}


def ours(algorithm: str, workers: int, envs: int, **settings) -> Entrant:
    name = f"bundled {algorithm}" + ("" if workers else ", no actor")
    sampling = {"num_workers": workers, "num_envs_per_worker": envs}
    return Entrant(name, "ours", {"algorithm": algorithm, **sampling, **ONE_PASS, **settings})


def rllib(algorithm: str, runners: int, envs: int, **settings) -> Entrant:
    sampling = {"num_env_runners": runners, "num_envs_per_env_runner": envs}
    return Entrant(f"RLlib {algorithm}", "rllib", {"algorithm": algorithm, **sampling, **settings})


def sample_factory(**settings) -> Entrant:
    return Entrant("Sample Factory", "sample_factory", settings)


ENTRANTS = {
    "ordinary": [
        ours("IMPALA", 2, 64),
        ours("APPO", 2, 64),
        rllib("IMPALA", 2, 64),
        rllib("APPO", 2, 64),
        sample_factory(num_workers=2, num_envs_per_worker=64, batched_sampling=True),
    ],
    "vector": [
        ours("IMPALA", 1, 512),
        Entrant("bare loop", "bare", {}),
        ours("APPO", 1, 512),
        rllib("IMPALA", 1, 256),
        rllib("APPO", 2, 256),
        sample_factory(vector_size=256, **SERIAL),
    ],
    "pong": [
        ours("IMPALA", 2, 32),
        replace(ours("IMPALA", 2, 32, precision="float32"), name="bundled IMPALA, float32"),
        rllib("IMPALA", 2, 16),
        sample_factory(vector_size=16, **SERIAL),
    ],
}
