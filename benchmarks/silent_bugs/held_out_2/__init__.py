"""The cases that were gathered after the first held-out set had been scored."""

from benchmarks.silent_bugs.case import Case

from . import beta_ppo, branching_actor_critic, ddpg, dueling_dqn, environments

CASES: list[Case] = [
    *environments.CASES,
    *beta_ppo.CASES,
    *branching_actor_critic.CASES,
    *dueling_dqn.CASES,
    *ddpg.CASES,
]
