"""Who runs each task, with the best settings that were found for it on two cores."""

from .runs import Entrant

BATCHED = {"batched_sampling": True, "worker_num_splits": 1, "num_envs_per_worker": 1}
SERIAL = {**BATCHED, "num_workers": 1, "serial_mode": True, "async_rl": False}


def ours(algorithm: str, workers: int, envs: int, **settings) -> Entrant:
    name = f"bundled {algorithm}" + ("" if workers else ", no actor")
    sampling = {"num_workers": workers, "num_envs_per_worker": envs}
    return Entrant(name, "ours", {"algorithm": algorithm, **sampling, **settings})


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
        ours("IMPALA", 1, 16),
        rllib("IMPALA", 1, 16),
        sample_factory(vector_size=16, **SERIAL),
    ],
    "solve": [
        ours("APPO", 0, 128, lr=0.005, lambda_=0.95, scale_rewards=True),
        ours("APPO", 1, 64, lr=0.005, lambda_=0.95, scale_rewards=True),
        rllib("IMPALA", 1, 32, lr=0.003, vf_loss_coeff=0.05, entropy_coeff=0.005),
        rllib(
            "APPO",
            1,
            32,
            lr=0.002,
            vf_loss_coeff=0.05,
            entropy_coeff=0.005,
            use_circular_buffer=False,
        ),
        sample_factory(
            vector_size=128,
            num_batches_per_epoch=4,
            learning_rate=0.005,
            exploration_loss_coeff=0.01,
            **SERIAL,
        ),
    ],
}
