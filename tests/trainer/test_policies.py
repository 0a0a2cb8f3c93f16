import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_metrics_plugin import APPO, IMPALA, Rule, attach, default_callbacks, load_policy, replay
from rl_metrics_plugin.trainer.envs.spaces import Observations
from tests.trainer.crews import COMINGS_AND_GOINGS, Crew, crew
from tests.trainer.probes import SMALL, learner_of, trainer

ONE_AND_TEN = crew(a=(0, 0, 1, "box"), b=(0, 0, 10, "box"))


def test_two_agents_on_one_policy_that_earn_1_and_10_give_11():
    with trainer(**ONE_AND_TEN, policies=["both"]) as built:
        sampling = built.train()["rl"]["sampling"]
    assert (sampling["return_mean"], sampling["length_mean"]) == (11, 1)
    returns = {
        "summed_return_mean": 11,
        "agent_return_mean": 5.5,
        "return_min": 1,
        "return_max": 10,
    }
    assert sampling["policies"] == {"both": returns}
    assert sampling["agents"] == {"a": {"return_mean": 1}, "b": {"return_mean": 10}}


def test_steps_are_the_environments_and_not_the_agents():
    with trainer(**ONE_AND_TEN) as built:
        rl = built.train()["rl"]
    assert rl["step"] == rl["sampling"]["episodes"] == 256
    assert list(rl["learner"]) == ["default_policy"]
    sampled, trained = (rl["throughput"][f"{kind}_steps_per_s"] for kind in ("sampled", "trained"))
    assert trained / sampled == pytest.approx(240 / 256)  # Half of the last fragment still waits.


def fragments_of(**config):
    with trainer(num_envs_per_worker=1, **config) as built:
        ((_, fragments),) = built._loop._samplers.collect(wait=True)
    return fragments


def test_an_agent_that_leaves_early_is_bootstrapped_only_if_it_was_truncated():
    agents = {"stays": (0, 3, 1, "box"), "dies": (0, 1, 2, "box"), "cut": (1, 2, 3, "box")}
    fragment = fragments_of(**crew(["cut"], **agents))["default_policy"]
    assert fragment["rewards"][:6].T.tolist() == [
        [1, 1, 1, 1, 0, 1],
        [2, 2, 0, 0, 0, 2],
        [0, 3, 3, 0, 0, 0],
    ]
    assert np.argwhere(fragment["terminated"][:5]).tolist() == [[1, 1], [3, 0]]
    assert np.argwhere(fragment["ended"][:5]).tolist() == [[1, 1], [2, 2], [3, 0]]
    assert fragment["obs"][0][1:4, 2, 0].tolist() == [2, 3, 4]  # With its final observation.


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)).map(sorted), max_size=3))
def test_each_agent_has_one_valid_step_for_each_that_it_took(lives):
    agents = {f"a{i}": (*life, i + 1, "discrete") for i, life in enumerate([(0, 3), *lives])}
    fragment = fragments_of(**crew(**agents), rollout_fragment_length=10)["default_policy"]
    for column, (first, last, pay, _) in enumerate(agents.values()):
        alive = [first <= t % 5 <= last for t in range(10)]
        assert fragment.valid[:, column].tolist() == alive
        assert (fragment["rewards"][:, column] == pay * np.array(alive)).all()
        seen = fragment["obs"][0][:-1, column][alive]
        assert seen.tolist() == [*range(first + 1, last + 2)] * 2


@pytest.mark.parametrize(
    "mapping",
    [
        {"a": np.str_("x"), "b": np.str_("y")},
        lambda agent: "x" if agent == "a" else "y",
        lambda agent_id, episode, worker, **kwargs: "x" if agent_id == "a" else "y",
    ],
)
def test_only_policies_to_train_train_and_all_are_saved(mapping, tmp_path):
    config = {**COMINGS_AND_GOINGS, "policies": {"x", "y"}, "policy_mapping_fn": mapping}
    with trainer(APPO, **config, policies_to_train=["y"], evaluation_interval=1) as built:
        before = [learner_of(built, each).model.flat_weights().tobytes() for each in "xy"]
        rl = built.train()["rl"]
        after = [learner_of(built, each).model.flat_weights().tobytes() for each in "xy"]
        built.save(str(tmp_path))
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)
    assert list(rl["learner"]) == ["y"]
    assert rl["sampling"]["return_mean"] == rl["evaluation"]["return_mean"] == 15
    assert [own["agent_return_mean"] for own in rl["sampling"]["policies"].values()] == [5, 10]
    assert load_policy(tmp_path, policy_id="x").act([1.0]).shape == (2,)
    with pytest.raises(ValueError, match=r"policy_id must be one of \['x', 'y'\]"):
        load_policy(tmp_path)
    with trainer(APPO, **config) as restored:
        restored.restore(str(tmp_path))
        assert learner_of(restored, "y").model.flat_weights().tobytes() == after[1]
        assert restored._loop.progress.recent == built._loop.progress.recent
    with trainer(APPO) as other, pytest.raises(ValueError, match=r"has the policies \['x', 'y'\]"):
        other.restore(str(tmp_path))


def test_each_policy_has_its_metric_before_any_episode_ends_and_its_dumps_replay(tmp_path):
    config = {**crew(a=(0, 90, 1, "box"), b=(0, 90, 1, "discrete")), "policy_mapping_fn": str}
    config["evaluation_interval"] = 5
    callbacks = default_callbacks(step_zero=False, rules=[Rule("b", lambda u: u.policy == "b")])
    with trainer(**config) as built, attach(built, logdir=tmp_path, callbacks=callbacks):
        rl = built.train()["rl"]
    assert math.isnan(rl["sampling"]["policies"]["b"]["agent_return_mean"])
    assert math.isnan(rl["evaluation"]["policies"]["b"]["agent_return_mean"])
    assert replay(tmp_path).gradients_reproduced


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**COMINGS_AND_GOINGS, "policies": None}, "'a' and 'b' differ in their spaces"),
        ({**ONE_AND_TEN, "policies": ["x", "y"]}, r"one of \['x', 'y'\], not 'a' for the agent"),
        ({**ONE_AND_TEN, "policy_mapping_fn": {"a": "x"}}, "not None for the agent 'b'"),
        ({**ONE_AND_TEN, "policies": ["a", "b", "c"]}, "policies has 'c', but the agents play"),
        ({**ONE_AND_TEN, "policies_to_train": ["x"]}, "policies_to_train has 'x'"),
        ({**ONE_AND_TEN, "policies": "ab"}, "must be a list of one or more policy ids"),
        ({**ONE_AND_TEN, "policies": ["team/a"]}, "The policy id 'team/a' has a '/'"),
        (crew(), "env has no possible_agents"),
        ({"policies": ["x"]}, "policies needs a PettingZoo environment"),
    ],
)
def test_a_wrong_mapping_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=message):
        IMPALA(config={**SMALL, **config})


def test_a_policy_whose_agents_never_come_starves_the_learner_and_says_so():
    config = {**crew(a=(0, 0, 1, "box"), b=(5, 5, 1, "box")), "policies": ["a", "b"]}
    config |= {"policies_to_train": ["b"], "learner_queue_timeout": 0.2}
    with trainer(**config) as built, pytest.raises(TimeoutError, match="sent no step of b"):
        built.train()


def test_an_agent_that_has_not_come_yet_shows_the_models_a_harmless_observation():
    fragments = fragments_of(**COMINGS_AND_GOINGS)
    assert fragments["b"]["obs"][0][:3, 0].tolist() == [1, 1, 3]
    huge = np.finfo(np.float32).max
    blank = Observations(spaces.Box(np.float32([-huge, 2]), np.float32([huge, 3]))).blank()
    assert blank[0].tolist() == [0, 2]


def test_an_agent_that_has_ended_and_stays_is_refused():
    class Stays(Crew):
        def step(self, actions):
            observations, rewards, _, *rest = super().step(actions)
            return observations, rewards, {"a": True}, *rest

    config = {**COMINGS_AND_GOINGS, "env": Stays}
    with trainer(**config) as built, pytest.raises(ValueError, match="'a' has ended"):
        built.train()


@pytest.mark.slow
@pytest.mark.matrix
def test_the_cooperative_example_beats_its_step_zero(tmp_path):
    script = [sys.executable, str(Path(__file__).parents[2] / "examples/two_keys.py"), tmp_path]
    printed = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    returns = {player: float(n) for player, n in re.findall(r"(\w+): return (\S+)", printed)}
    assert max(returns["untrained"], returns["random"]) < 3 < 7 < returns["trained"]
