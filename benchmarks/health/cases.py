"""The runs of the health benchmark. The checks were never tuned on the tasks of `UNSEEN`."""

from typing import Any, NamedTuple


class Fault(NamedTuple):
    causes: tuple[str, ...]  # The checks that name it. A harmless variant has none.
    settings: dict[str, Any] | None = None  # Without any, it is a fault of the environment.


FAULTS = {
    "no_reward": Fault(("no_reward",)),
    "reward_stops": Fault(("no_reward",)),
    "nan_reward": Fault(("nan_or_inf",)),
    "huge_rewards": Fault(("value_loss_clipped",)),  # On RLlib, with its default clip.
    "endless": Fault(("episodes_never_end",)),
    "constant_observations": Fault(("observations_constant",)),
    "stale_observations": Fault(("observations_stale",)),
    "huge_observations": Fault(("observations_badly_scaled",)),  # With no filter.
    "noise_for_observations": Fault(("policy_ignores_observations",)),
    "actions_ignored": Fault(("policy_still_uniform", "no_better_than_random")),
    "no_discount": Fault(("horizon_too_short",), {"gamma": 0.0}),
    "large_entropy_bonus": Fault(("entropy_bonus_too_high",), {"entropy_coeff": 10.0}),
    "low_rate": Fault(("learning_rate_too_low",), {"lr": 1e-8}),
    "high_rate": Fault(("learning_rate_too_high",), {"lr": 0.5}),
    "rate_jumps": Fault(
        ("learning_rate_too_high",), {"lr_schedule": [[0, 1e-3], [60_000, 1e-3], [60_001, 1]]}
    ),
    "stale_weights": Fault(
        ("policy_lag_high", "policy_lag_growing"), {"broadcast_interval": 10**6}
    ),
    "jackpot": Fault(()),
    "rate_falls_to_zero": Fault((), {"lr_schedule": [[0, 1.5e-3], [80_000, 0]]}),
}


class Case(NamedTuple):
    task: str
    trainer: str  # One of `record.TRAINERS`.
    fault: str | None = None

    @property
    def name(self) -> str:
        return f"{self.task.rpartition(':')[2]}-{self.trainer}-{self.fault or 'sound'}"

    @property
    def causes(self) -> tuple[str, ...]:
        return FAULTS[self.fault].causes if self.fault else ()


def _cases(task: str, **faults: str) -> list[Case]:
    """Each keyword is a trainer, with the faults that it is run with. "-" stands for none."""
    return [
        Case(task, trainer, None if fault == "-" else fault)
        for trainer, names in faults.items()
        for fault in names.split()
    ]


TUNING = [
    *_cases(
        "CartPole-v1",
        appo="- rate_falls_to_zero no_discount large_entropy_bonus stale_observations rate_jumps",
        impala="- stale_weights",
        rllib_ppo="- high_rate",
        rllib_dqn="-",
    ),
    *_cases(
        "Pendulum-v1",
        appo="- low_rate constant_observations huge_observations",
        impala="- high_rate",
        rllib_ppo="huge_rewards",
        rllib_sac="-",
    ),
    *_cases("Acrobot-v1", appo="- endless", impala="-"),
    *_cases("FrozenLake-v1", appo="- no_reward", impala="- nan_reward", rllib_ppo="-"),
    *_cases(
        "CoinBandit",
        appo="- reward_stops actions_ignored",
        impala="- noise_for_observations",
        rllib_ppo="- low_rate",
    ),
    *_cases(
        "Catch",
        appo="- jackpot noise_for_observations",
        impala="- constant_observations",
        rllib_old_ppo="- no_reward",
    ),
    *_cases(
        "LunarLander-v3",
        appo="- constant_observations no_discount actions_ignored",
        impala="- low_rate",
        rllib_ppo="- huge_rewards",
    ),
    *_cases(
        "InvertedPendulum-v5",
        appo="- rate_falls_to_zero huge_observations rate_jumps stale_weights",
        impala="- no_discount",
        rllib_ppo="- stale_observations",
    ),
    *_cases("Reacher-v5", appo="- nan_reward endless", impala="- no_reward", rllib_ppo="-"),
    *_cases(
        "Blackjack-v1",
        appo="- large_entropy_bonus noise_for_observations",
        impala="- reward_stops",
        rllib_ppo="- low_rate",
        rllib_old_ppo="-",
    ),
    *_cases(
        "GaussianBandit",
        appo="- jackpot noise_for_observations",
        impala="- high_rate",
        rllib_ppo="- large_entropy_bonus",
    ),
    *_cases("minigrid:MiniGrid-Empty-Random-5x5-v0", appo="- high_rate", impala="-"),
    *_cases(
        "Hopper-v5",
        appo="- constant_observations no_discount actions_ignored",
        impala="- low_rate",
        rllib_ppo="- huge_rewards",
    ),
    *_cases(
        "InvertedDoublePendulum-v5",
        appo="- rate_falls_to_zero huge_observations rate_jumps stale_weights",
        impala="- no_discount",
        rllib_ppo="- stale_observations",
    ),
    *_cases("Pusher-v5", appo="- nan_reward endless", impala="- no_reward", rllib_ppo="-"),
    *_cases(
        "Taxi-v3",
        appo="- large_entropy_bonus noise_for_observations",
        impala="- reward_stops",
        rllib_ppo="- low_rate",
        rllib_old_ppo="-",
    ),
    *_cases(
        "SkewedBandit",
        appo="- jackpot noise_for_observations",
        impala="- high_rate",
        rllib_ppo="- large_entropy_bonus",
    ),
    *_cases("minigrid:MiniGrid-Dynamic-Obstacles-5x5-v0", appo="- high_rate", impala="-"),
]
UNSEEN = [
    *_cases(
        "BipedalWalker-v3",
        appo="- constant_observations no_discount actions_ignored",
        impala="- low_rate",
        rllib_ppo="- huge_rewards",
    ),
    *_cases(
        "Humanoid-v5",
        appo="- rate_falls_to_zero huge_observations rate_jumps stale_weights",
        impala="- no_discount",
        rllib_ppo="- stale_observations",
    ),
    *_cases("HalfCheetah-v5", appo="- nan_reward endless", impala="- no_reward", rllib_ppo="-"),
    *_cases(
        "MinAtarBreakout",
        appo="- large_entropy_bonus noise_for_observations",
        impala="- reward_stops",
        rllib_ppo="- low_rate",
        rllib_old_ppo="-",
    ),
    *_cases(
        "HeavyTailBandit",
        appo="- jackpot noise_for_observations",
        impala="- high_rate",
        rllib_ppo="- large_entropy_bonus",
    ),
    *_cases("minigrid:MiniGrid-LavaGapS5-v0", appo="- high_rate", impala="-"),
]
SPLITS = {"tuning": TUNING, "unseen": UNSEEN}
