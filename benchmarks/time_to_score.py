"""Seconds to a score, start-up included: `python -m benchmarks.time_to_score [env ...]`.

Each system runs alone on the machine. The slow ones run only the first seed.
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Sequence

from matplotlib.figure import Figure

from .runs import HERE, Entrant, Point, run, seconds_to

GOALS = {"LunarLander-v3": 200, "HalfCheetah-v5": 3000}
SEEDS = (0, 1, 2)
LIMIT_S = 600
REPORT_GAP_S = 5  # So that a peer's last report comes after its time is up.
# A peer is stopped once it has taken this many times the bundled trainer's median so far.
FAST_PEERS_LEAD = 4
SLOW_PEERS_LEAD = {"LunarLander-v3": 12, "HalfCheetah-v5": 6}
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
ON_ENVPOOL = Entrant("bundled APPO, on EnvPool", "learners.ours", {})
FAST_PEER = Entrant("Sample Factory", "learners.sample_factory", SAMPLE_FACTORY)

Runs = dict[str, list[list[Point]]]  # By entrant, then by seed.


def peers_on(env: str) -> list[Entrant]:
    """Return the other libraries that enter the race on `env` with the first seed only."""
    is_continuous = env.startswith("HalfCheetah")
    rllib = {**RLLIB, "model_config": {**RLLIB["model_config"], "free_log_std": is_continuous}}
    sbx = dict(ZOO[env])
    if network := sbx.get("policy_kwargs"):
        sbx["policy_kwargs"] = {**network, "activation_fn": network["activation_fn"].lower()}
    return [
        Entrant("Stable-Baselines3 PPO", "learners.sb3", ZOO[env]),
        Entrant("SBX PPO", "learners.sbx", sbx),
        Entrant("RLlib PPO", "learners.rllib", rllib),
    ]


def race(env: str, left_out: Sequence[str]) -> Runs:
    runs: Runs = {}

    def enter(entrant: Entrant, seed: int, limit_s: float, task: str = env) -> None:
        if any(name in entrant.name for name in left_out):
            return
        points = run(entrant, task, seed, lambda seen: seen[-1].mean_return >= GOALS[env], limit_s)
        print(f"{env}, seed {seed}, {entrant.name}: {points[-1]}", file=sys.stderr)
        runs.setdefault(entrant.name, []).append(points)

    def limit(lead: float) -> float:
        ours = statistics.median(seconds_to(points, GOALS[env]) for points in runs[OURS.name])
        return min(math.ceil(lead * ours) + REPORT_GAP_S, LIMIT_S)

    for seed in SEEDS:  # They take turns, so that the machine's slow spells hit both alike.
        enter(OURS, seed, LIMIT_S)
        enter(FAST_PEER, seed, limit(FAST_PEERS_LEAD))
    enter(ON_ENVPOOL, SEEDS[0], limit(FAST_PEERS_LEAD), f"envpool:{env}")
    for entrant in peers_on(env):
        enter(entrant, SEEDS[0], limit(SLOW_PEERS_LEAD[env]))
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
    names = list({name: None for runs in races.values() for name in runs})
    for axes, (env, runs) in zip(figure.subplots(1, len(GOALS)), races.items(), strict=False):
        for name, seeds in runs.items():
            index = names.index(name)
            for seed, points in enumerate(seeds):
                seconds, _, returns = zip(*points, strict=True)
                axes.plot(seconds, returns, f"C{index}", label=None if seed else name, linewidth=1)
        axes.axhline(GOALS[env], color="grey", linestyle=":")
        axes.set(title=env, xlabel="seconds since the process started", xlim=(0, None))
    figure.axes[0].set_ylabel("mean return of the last 100 episodes")
    figure.axes[0].legend(frameon=False)
    figure.savefig(PLOT, dpi=100)


def main(envs: list[str], left_out: list[str]) -> None:
    """Race on `envs`. The plot also shows the other task, if an earlier call has stored it."""
    if unknown := set(envs) - GOALS.keys():
        sys.exit(f"{', '.join(unknown)}: the tasks are {', '.join(GOALS)}.")
    CURVES.mkdir(parents=True, exist_ok=True)
    for env in envs:
        print_table(env, runs := race(env, left_out))
        (CURVES / env).write_text(json.dumps(runs))
    plot({env: json.loads((CURVES / env).read_text()) for env in GOALS if (CURVES / env).exists()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(GOALS))
    parser.add_argument("--without", nargs="+", default=[], help="Parts of the peers' names.")
    asked = parser.parse_args()
    main(asked.envs, asked.without)
