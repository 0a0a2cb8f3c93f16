"""Runs a dump's update again, in a learner of its own on the CPU."""

from collections.abc import Callable
from typing import Any

from ray.rllib.policy.sample_batch import SampleBatch

from rl_metrics_plugin.diagnostics.hooks import UpdateHooks
from rl_metrics_plugin.dumps.format import Dump

from ..introspection import set_coefficients
from .wrappers import LearnerWrappers


def run_update(dump: Dump, hooks: UpdateHooks, code: Callable[[], Any]) -> None:
    learner_class, config, module_spec = code()
    config = config.copy(copy_frozen=False)
    # With a seed, RLlib would switch this process to deterministic algorithms.
    vars(config).update(num_learners=0, num_gpus_per_learner=0, seed=None)
    learner, state = learner_class(config=config, module_spec=module_spec), dump.state
    learner.build()
    try:
        for policy, weights in {**state["other_weights"], state["policy"]: dump.weights}.items():
            learner.module[policy].load_state_dict(weights)
        set_coefficients(learner, state["coefficients"])
        LearnerWrappers(learner, hooks, dump.tower)
        batches = {**state["other_batches"], state["policy"]: dump.batch}
        learner._update({policy: SampleBatch(batches[policy]) for policy in state["order"]})
    finally:
        _end_thread(learner)


def _end_thread(learner: Any) -> None:
    """End the thread that the learners of IMPALA and APPO start."""
    if hasattr(learner, "shutdown"):
        learner.shutdown()
    elif hasattr(learner, "_learner_thread"):
        learner._learner_thread.stopped = True
