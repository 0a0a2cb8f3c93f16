"""How often `compare` says "better", rightly and wrongly: `python -m benchmarks.verdicts`."""

import numpy as np

from rl_metrics_plugin.stored.comparison.evidence import LEVEL, p_values

SWEEPS = 2000

# Each draws the final returns of some seeds. A `gain` of 1 is a clear difference.
SHAPES = {
    "normal": lambda rng, seeds, gain: rng.normal(3 * gain, 1, seeds),
    "skewed": lambda rng, seeds, gain: rng.lognormal(3 * gain, 1, seeds),
    "capped": lambda rng, seeds, gain: rng.normal(450 + 300 * gain, 100, seeds).clip(max=500),
    "two-moded": lambda rng, seeds, gain: np.where(rng.random(seeds) < 0.5 + 0.45 * gain, 450, 20),
}
# The seeds of each config.
DESIGNS = [[seeds] * configs for configs in (2, 3, 5, 8) for seeds in (2, 3, 4, 5, 7, 10)]
DESIGNS += [[2, 10], [3, 5], [4, 9], [2, 5, 10], [3, 3, 10, 10], [2, 3, 4, 5, 6, 7, 8, 10]]


def beaten_by_leader(returns):
    """Return the config with the best mean, and those than which it is called better."""
    leader, *rivals = sorted(range(len(returns)), key=lambda config: -returns[config].mean())
    losses = [np.sign(returns[each] - returns[leader][:, None]) / 2 + 0.5 for each in rivals]
    found = p_values([returns[each].tolist() for each in (leader, *rivals)], losses)
    return leader, [each for each, p in zip(rivals, found, strict=True) if p <= LEVEL]


def sweeps_of(shape, design, gains, sweeps):
    rng = np.random.default_rng(0)
    for _ in range(sweeps):
        pairs = zip(design, gains, strict=True)
        yield beaten_by_leader([SHAPES[shape](rng, seeds, gain) for seeds, gain in pairs])


def false_alarms(shape, design, worse=0, sweeps=SWEEPS):
    """Return the share of sweeps in which a config beats its equal. The last few are `worse`."""
    gains = [0] * (len(design) - worse) + [-1] * worse
    outcomes = sweeps_of(shape, design, gains, sweeps)
    return np.mean(
        [any(gains[each] >= gains[best] for each in beaten) for best, beaten in outcomes]
    )


def power(shape, configs, seeds, sweeps=SWEEPS):
    """Return the share of sweeps in which one clearly better config beats all others."""
    gains = [1] + [-1 if shape == "two-moded" else 0] * (configs - 1)
    outcomes = sweeps_of(shape, [seeds] * configs, gains, sweeps)
    return np.mean([best == 0 and len(beaten) == configs - 1 for best, beaten in outcomes])


def main():
    sizes = [(configs, seeds) for configs in (2, 8) for seeds in (4, 5, 7, 10)]
    names = " | ".join(f"{configs} x {seeds}" for configs, seeds in sizes)
    print(f"| returns | most false alarms | {names} |\n|{' --- |' * (len(sizes) + 2)}")
    for shape in SHAPES:
        worst = max(
            false_alarms(shape, design, worse)
            for design in DESIGNS
            for worse in {0, max(len(design) - 2, 0)}
        )
        found = " | ".join(f"{power(shape, *size):.0%}" for size in sizes)
        print(f"| {shape} | {worst:.1%} | {found} |", flush=True)


if __name__ == "__main__":
    main()
