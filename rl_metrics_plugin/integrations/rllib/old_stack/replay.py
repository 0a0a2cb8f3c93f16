"""Runs a dump's update again, in a policy of its own with one tower on the CPU."""

from collections.abc import Callable
from typing import Any

from ray.rllib.policy.sample_batch import SampleBatch

from rl_metrics_plugin.diagnostics.hooks import UpdateHooks
from rl_metrics_plugin.dumps.format import Dump

from ..introspection import set_coefficients
from .wrappers import PolicyWrappers


def run_update(dump: Dump, hooks: UpdateHooks, code: Callable[[], Any]) -> None:
    policy_class, observation_space, action_space, config = code()
    config = {**config, "num_gpus": 0, "_fake_gpus": False}
    policy, state = policy_class(observation_space, action_space, config), dump.state
    policy.model.load_state_dict(dump.weights)
    policy.model.train()
    if state["target"] is not None:
        policy.target_models[policy.model].load_state_dict(state["target"])
    set_coefficients(policy, state["coefficients"])
    PolicyWrappers(dump.policy, policy, hooks, lambda: dump.step)
    batch = SampleBatch(dump.batch, _is_training=True)
    vars(batch).update(state["batch"])
    policy._multi_gpu_parallel_grad_calc([policy._lazy_tensor_dict(batch)])
