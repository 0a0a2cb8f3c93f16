"""The cases that may be read and run while checks are written."""

from benchmarks.silent_bugs.case import Case

from . import (
    a2c,
    dqn,
    environments,
    gaussian_ppo,
    masked_ppo,
    ppo,
    recurrent_ppo,
    reinforce,
    sac,
    sb3,
)

CASES: list[Case] = [
    *environments.CASES,
    *ppo.CASES,
    *gaussian_ppo.CASES,
    *masked_ppo.CASES,
    *recurrent_ppo.CASES,
    *a2c.CASES,
    *reinforce.CASES,
    *dqn.CASES,
    *sac.CASES,
    *sb3.CASES,
]
