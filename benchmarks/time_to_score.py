"""Seconds to a score, start-up included: `python -m benchmarks.time_to_score [env ...]`.

Each system runs alone on the machine. The two slow ones run only the first seed.
"""

import json
import math
import statistics
import sys

from matplotlib.figure import Figure

from .runs import HERE, Entrant, Point, run, seconds_to

GOALS = {"LunarLander-v3": 200, "HalfCheetah-v5": 3000}
SEEDS = (0, 1, 2)
LIMIT_S = 600
# A peer is stopped once it has taken this many times as long as the bundled trainer's median.
FAST_PEERS_LEAD, SLOW_PEERS_LEAD = 3, 6
CURVES, PLOT = HERE.parent / "results/time_to_score", HERE.parent / "docs/return_against_time.png"

# The settings in RL Baselines3 Zoo's `hyperparams/ppo.yml`.
ZOO = {
    "LunarLander-v3": {
        "threads": 1,
        "n_envs": 16,
        "n_steps": 1024,
        "batch_size": 64,
        "n_epochs": 4,
        "gamma": 0.999,
        "gae_lambda": 0.98,
        "ent_coef": 0.01,
    },
    "HalfCheetah-v5": {
        "threads": 2,
        "normalize": True,
        "n_envs": 1,
        "n_steps": 512,
        "batch_size": 64,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.92,
        "ent_coef": 0.000401762,
        "learning_rate": 2.0633e-05,
        "clip_range": 0.1,
        "max_grad_norm": 0.8,
        "vf_coef": 0.58096,
        "policy_kwargs": {
            "log_std_init": -2,
            "ortho_init": False,
            "activation_fn": "ReLU",
            "net_arch": [256, 256],
        },
    },
}
# RLlib's own tuned files need dozens of cores, so it gets the batches of the bundled APPO.
RLLIB = {
    "num_env_runners": 2,
    "num_envs_per_env_runner": 16,
    "train_batch_size_per_learner": 2048,
    "minibatch_size": 256,
    "num_epochs": 5,
    "lr": 1e-3,
    "lambda_": 0.95,
    "clip_param": 0.2,
    "use_kl_loss": False,
    "vf_clip_param": 1e9,
    "model_config": {"fcnet_hiddens": [64, 64], "vf_share_layers": False, "free_log_std": False},
}
# The settings of Sample Factory's MuJoCo example, with two workers.
SAMPLE_FACTORY = {
    "num_workers": 2,
    "num_envs_per_worker": 32,
    "async_rl": False,
    "encoder_mlp_layers": [64, 64],
    "nonlinearity": "tanh",
    "policy_initialization": "torch_default",
    "adaptive_stddev": False,
    "rollout": 64,
    "batch_size": 1024,
    "num_batches_per_epoch": 4,
    "num_epochs": 2,
    "learning_rate": 0.00295,
    "lr_schedule": "linear_decay",
    "train_for_env_steps": 10_000_000,
    "kl_loss_coeff": 0.1,
    "ppo_clip_ratio": 0.2,
    "value_loss_coeff": 1.3,
    "exploration_loss_coeff": 0.0,
    "max_grad_norm": 3.5,
    "value_bootstrap": True,
}
OURS = Entrant("bundled APPO", "learners.ours", {})
FAST_PEER = Entrant("Sample Factory", "learners.sample_factory", SAMPLE_FACTORY)

Runs = dict[str, list[list[Point]]]  # By entrant, then by seed.


def race(env: str) -> Runs:
    runs: Runs = {}

    def enter(entrant: Entrant, seed: int, limit_s: float) -> None:
        points = run(entrant, env, seed, lambda seen: seen[-1].mean_return >= GOALS[env], limit_s)
        print(f"{env}, seed {seed}, {entrant.name}: {points[-1]}", file=sys.stderr)
        runs.setdefault(entrant.name, []).append(points)

    def limit(lead: float) -> float:
        ours = statistics.median(seconds_to(points, GOALS[env]) for points in runs[OURS.name])
        return min(lead * ours, LIMIT_S)

    for seed in SEEDS:  # They take turns, since the machine's speed drifts.
        enter(OURS, seed, LIMIT_S)
        enter(FAST_PEER, seed, limit(FAST_PEERS_LEAD))
    is_continuous = env.startswith("HalfCheetah")
    rllib = {**RLLIB, "model_config": {**RLLIB["model_config"], "free_log_std": is_continuous}}
    for entrant in (
        Entrant("Stable-Baselines3 PPO", "learners.sb3", ZOO[env]),
        Entrant("RLlib PPO", "learners.rllib", rllib),
    ):
        enter(entrant, SEEDS[0], limit(SLOW_PEERS_LEAD))
    return runs


def print_table(env: str, runs: Runs) -> None:
    print(f"\n| {env} | seconds to {GOALS[env]} | by seed | the first row is sooner by |")
    print("| --- " * 4 + "|")
    first = None
    for name, seeds in runs.items():
        times = [seconds_to(points, GOALS[env]) for points in seeds]
        ends = [points[-1] for points in seeds]
        median = statistics.median(end.seconds for end in ends)
        first, over = first or median, "over " * (statistics.median(times) > median)
        by_seed = ", ".join(
            f"{end.seconds:.0f}"
            + f" (stopped at a return of {end.mean_return:.0f})" * (t == math.inf)
            for end, t in zip(ends, times, strict=True)
        )
        print(
            f"| {name} | {over}{median:.0f} | {by_seed} | {over}{median / first:.1f} |", flush=True
        )


def plot(races: dict[str, Runs]) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (env, runs) in zip(figure.subplots(1, len(GOALS)), races.items(), strict=False):
        for index, (name, seeds) in enumerate(runs.items()):
            for seed, points in enumerate(seeds):
                seconds, _, returns = zip(*points, strict=True)
                axes.plot(seconds, returns, f"C{index}", label=None if seed else name, linewidth=1)
        axes.axhline(GOALS[env], color="grey", linestyle=":")
        axes.set(title=env, xlabel="seconds since the process started", xlim=(0, None))
    figure.axes[0].set_ylabel("mean return of the last 100 episodes")
    figure.axes[0].legend(frameon=False)
    figure.savefig(PLOT, dpi=100)


def main(envs: list[str]) -> None:
    """Race on `envs`. The plot also shows the other task, if an earlier call has stored it."""
    if unknown := set(envs) - GOALS.keys():
        sys.exit(f"{', '.join(unknown)}: the tasks are {', '.join(GOALS)}.")
    CURVES.mkdir(parents=True, exist_ok=True)
    for env in envs:
        print_table(env, runs := race(env))
        (CURVES / env).write_text(json.dumps(runs))
    plot({env: json.loads((CURVES / env).read_text()) for env in GOALS if (CURVES / env).exists()})


if __name__ == "__main__":
    main(sys.argv[1:] or list(GOALS))
