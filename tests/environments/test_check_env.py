"""Each bug is named in the environment that has it, and none in the same one without."""

import json
import random
import sys
from types import MappingProxyType

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec
from stable_baselines3.common.monitor import Monitor
from typer.testing import CliRunner

from rl_metrics_plugin import APPO, attach, check_env
from rl_metrics_plugin.cli.main import app

SECONDS = 0.5


class Walk(gym.Env):
    """A walk on a plane, with a clock. `bug` switches one mistake on."""

    in_common = np.zeros(2)

    def __init__(self, bug=None):
        self.bug = bug
        kind = np.int64 if bug == "floats as integers" else np.float32
        self.observation_space = spaces.Dict(
            place=spaces.Box(-9, 9, (2,), kind), clock=spaces.Discrete(11)
        )
        self.action_space = spaces.Box(-1, 1, (2,))
        self.buffer = np.zeros(2, np.float32)
        self.place = self.in_common if bug == "class attribute" else np.zeros(2)
        self.drift = 0.0

    def reset(self, *, seed=None, options=None):
        seeds = {"seed dropped": None, "seed 0": seed or None, "seed fixed": 3}
        if self.bug == "seed stored":
            self.stored = seed = self.stored if seed is None else seed
        super().reset(seed=seeds.get(self.bug, seed))
        self.steps = 0
        self.place[:] = (np.random if self.bug == "global generator" else self.np_random).random(2)
        if self.bug != "leak":
            self.drift = 0.0
        self.first = self.observe()
        return self.first, {}

    def observe(self):
        place = self.place.astype(np.float64 if self.bug == "float64" else np.float32)
        if self.bug == "reused":
            self.buffer[:] = place
            place = self.buffer
        observation = {"place": place, "clock": self.steps}
        changes = {
            "units": {"place": place * 3600},
            "discrete": {"clock": self.steps + 1},
            "extra key": {"speed": place},
            "shape": {"place": place[:1]},
            "nan": {"place": place * np.float32("nan" if self.steps == 4 else 1)},
        }
        return observation | changes.get(self.bug, {})

    def step(self, action):
        if self.bug == "in place":
            action *= 0.5
        if self.bug == "raises" and self.steps == 2:
            raise KeyError("no such room")
        used = {"cast": action.astype(int), "one part": action * [1, 0]}.get(self.bug, action)
        self.drift = min(self.drift + 0.01, 0.2)
        self.place += 0.5 * used + self.drift
        self.steps += 1
        reward = {"no reward": 0.0, "none": None}.get(self.bug, -abs(self.place[0]))
        is_over = self.steps == 10 and self.bug != "endless"
        observation = dict(self.first) if self.bug == "frozen" else self.observe()
        if self.bug == "old api":
            return observation, reward, is_over, {}
        terminated = is_over and self.bug in ("limit", "both flags")
        return observation, reward, terminated, is_over and self.bug != "limit", {}


BUGS = {
    "floats as integers": ("wrong_dtype", "observation['place'][0] is"),
    "float64": ("wider_dtype", "observation['place'] has the dtype float64"),
    "units": ("outside_space", "observation['place'][0] is"),
    "discrete": ("outside_space", "At step 10 of episode 1, observation['clock'] is 11"),
    "extra key": ("wrong_structure", "'speed'"),
    "shape": ("wrong_structure", "shape (1,)"),
    "nan": ("not_finite", "At step 4 of episode 1, observation['place'][0] is nan"),
    "none": ("wrong_return_values", "the reward is None"),
    "old api": ("wrong_return_values", "4 values"),
    "raises": ("env_raises", "KeyError"),
    "reused": ("reused_buffer", "observation['place']"),
    "in place": ("action_modified", "the action"),
    "seed dropped": ("seed_ignored", "same seed"),
    "seed 0": ("seed_ignored", "same seed"),
    "seed fixed": ("seed_ignored", "one fixed seed"),
    "global generator": ("seed_ignored", "global generator"),
    "seed stored": ("episodes_repeat", "without a seed"),
    "leak": ("state_survives_reset", "Walk.drift"),
    "class attribute": ("state_shared", "Walk.in_common"),
    "cast": ("actions_ignored", "Other actions"),
    "one part": ("actions_ignored", "action[1]"),
    "frozen": ("observation_frozen", "never differed"),
    "no reward": ("reward_never_comes", "Every reward was 0"),
    "both flags": ("time_limit_terminates", "truncated too"),
}


def warnings_of(env, **options):
    report = check_env(env, seconds=SECONDS, **options)
    return [each for each in report if each.severity != "info"]


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_named_with_its_key_its_step_and_its_place(bug):
    finding, *others = warnings_of(Walk, env_config={"bug": bug})
    assert len(others) == (bug in ("shape", "none", "frozen"))  # These hide an action or a reward.
    check, words = BUGS[bug]
    assert finding.check == check
    assert words in finding.message
    assert finding.location.startswith(__file__)


def test_a_last_step_that_a_clock_shows_may_be_the_task_and_so_is_only_advice():
    report = check_env(Walk, {"bug": "limit"}, seconds=SECONDS)
    assert [(each.check, each.severity) for each in report] == [("time_limit_terminates", "info")]
    assert report.passed


class Drift(gym.Env):
    """It terminates at step 40, and `shows` says what marks that step."""

    observation_space = spaces.Box(-100, 100, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, shows=None, can_fall=False):
        self.shows = shows
        self.can_fall = can_fall

    def observe(self):
        hints = {
            "time left": [1 - self.time / 40, 0],
            "phase": [np.cos(self.time / 13), 0],
            "moves made": [self.lefts, self.time - self.lefts],
            "last call": [self.time == 39, 0],
            "weekday": [(self.first_day + self.time) % 7, 0],
        }
        return np.float32([self.place, *hints.get(self.shows, [0, 0])])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal()
        self.first_day = self.np_random.integers(7)
        self.time = 0
        self.lefts = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.lefts += action == 0
        self.place += action - 0.5
        is_over = self.time == 40
        reward = -abs(self.place) + 50 * (is_over and self.shows == "payout")
        has_fallen = self.can_fall and abs(self.place) > 3
        return self.observe(), reward, bool(is_over or has_fallen), False, {}


@pytest.mark.parametrize("can_fall", [False, True])
@pytest.mark.parametrize(
    ("shows", "severity"),
    [(None, "warning"), ("weekday", "warning")]
    + [(each, "info") for each in ("time left", "phase", "moves made", "last call", "payout")],
)
def test_a_termination_at_a_fixed_step_is_a_time_limit_unless_it_is_marked(
    shows, severity, can_fall
):
    report = check_env(Drift, {"shows": shows, "can_fall": can_fall}, seconds=SECONDS)
    assert [(each.check, each.severity) for each in report] == [("time_limit_terminates", severity)]


class Joined(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


def negated(env):
    return gym.wrappers.TransformReward(env, lambda reward: -reward)


def test_a_wrapper_that_changes_a_meaning_is_named():
    (finding,) = warnings_of(lambda: Joined(gym.make("Pendulum-v1")))
    assert "The wrapper Joined has turned a truncation into a termination" in finding.message
    (finding,) = warnings_of(lambda: negated(Monitor(Walk())))
    assert finding.check == "reward_negated"


class Doors(gym.Env):
    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3)

    def __init__(self, mask=lambda legal: legal):
        self.mask = mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.closed = int(self.np_random.integers(3))
        return self.closed, {}

    def action_masks(self):
        return self.mask(np.arange(3) != self.closed)

    def step(self, action):
        info = {"illegal": action == self.closed}
        return self.closed, float(action), True, False, info


@pytest.mark.parametrize(
    "mask", [np.logical_not, np.zeros_like, lambda legal: legal[:2], lambda legal: legal * -1.0]
)
def test_a_wrong_mask_is_named(mask):
    assert {each.check for each in warnings_of(lambda: Doors(mask))} == {"illegal_mask"}


class Pair(ParallelEnv):
    possible_agents = ("a", "b")
    metadata = MappingProxyType({"name": "pair"})
    render_mode = None

    def __init__(self, bug=None):
        self.walks = {"a": Walk(), "b": Walk(bug)}

    def observation_space(self, agent):
        return self.walks[agent].observation_space

    def action_space(self, agent):
        return self.walks[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {a: walk.reset(seed=seed)[0] for a, walk in self.walks.items()}, {"a": {}, "b": {}}

    def step(self, actions):
        steps = {agent: self.walks[agent].step(action) for agent, action in actions.items()}
        self.agents = [] if steps["a"][3] else self.agents
        return tuple({agent: step[part] for agent, step in steps.items()} for part in range(5))


def test_a_bug_of_one_agent_is_blamed_on_that_agent():
    (finding,) = warnings_of(lambda: Pair("units"))
    assert "for 'b', observation['place']" in finding.message


def test_one_object_in_every_slot_is_named_and_left_alone():
    walk = Walk()
    (finding,) = warnings_of(lambda: gym.vector.SyncVectorEnv([lambda: walk] * 2))
    assert finding.check == "state_shared"
    assert not hasattr(walk, "steps")


class Recall(gym.Env):
    """Only the last action counts. It has to repeat what the reset has shown."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length, has_own_generator=False):
        self.length = length
        self.generator = np.random.default_rng(0) if has_own_generator else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = (self.generator or self.np_random).uniform(-1, 1)
        self.time = 0
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        self.time += 1
        is_last = self.time == self.length
        reward = float(is_last and action == (self.cue > 0))
        return np.float32([0, self.time / self.length]), reward, is_last, False, {}


@pytest.mark.parametrize("length", [3, 4, 5, 20, 30])
def test_actions_count_although_only_the_last_one_does(length):
    assert warnings_of(lambda: Recall(length)) == []


def test_a_generator_that_the_seed_does_not_reach_is_named():
    (finding,) = warnings_of(lambda: Recall(5, has_own_generator=True))
    assert (finding.check, "Recall.generator" in finding.message) == ("seed_ignored", True)


class Corridor(gym.Env):
    """Walking into a wall is illegal. Action 2 waits, and costs as much as that does."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3)

    def __init__(self, forgets_a_wall=False, slips=False):
        self.forgets_a_wall = forgets_a_wall
        self.slips = slips

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(4))
        return self.cell, {}

    def action_masks(self):
        return np.array([self.cell > 0, self.cell < 3 or self.forgets_a_wall, True])

    def step(self, action):
        before = self.cell
        if not (self.slips and self.np_random.random() < 0.2):
            self.cell = int(np.clip(before + (-1, 1, 0)[action], 0, 3))
        reward = -1.0 if self.slips or self.cell == before else 1.0
        return self.cell, reward, False, bool(self.np_random.random() < 0.05), {}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, []), ({"slips": True}, []), ({"forgets_a_wall": True}, ["illegal_mask"])],
)
def test_an_allowed_action_is_not_punished_as_a_forbidden_one_is(options, expected):
    assert [each.check for each in warnings_of(Corridor, env_config=options)] == expected


@pytest.mark.parametrize(("hand_out", "expected"), [(np.copy, []), (np.asarray, ["reused_buffer"])])
def test_a_mask_in_info_stays_as_it_was_returned(hand_out, expected):
    class MaskInInfo(gym.Wrapper):
        mask = None

        def reset(self, **options):
            observation, _ = self.env.reset(**options)
            self.mask = self.env.action_masks()
            return observation, {"action_mask": hand_out(self.mask)}

        def step(self, action):
            *outcome, _ = self.env.step(action)
            self.mask[:] = self.env.action_masks()
            return *outcome, {"action_mask": hand_out(self.mask)}

    assert [each.check for each in warnings_of(lambda: MaskInInfo(Corridor()))] == expected


RIGHT = {
    "walk": Walk,
    "a built one": Walk(),
    "masked": Doors,
    "parallel": Pair,
    "turn-based": lambda: parallel_to_aec(Pair()),
    "rare reward": "FrozenLake-v1",
    "constant reward": "MountainCar-v0",
    "tuples": "Blackjack-v1",
    "vector": lambda: gym.make_vec("Taxi-v3", 2, "sync"),
    "a cost": lambda: Monitor(negated(Walk())),
    "normalized": lambda: gym.wrappers.NormalizeObservation(
        gym.wrappers.NormalizeReward(gym.make("Pendulum-v1"))
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_environment_gets_no_finding(name):
    assert warnings_of(RIGHT[name]) == []


def test_the_global_generators_are_put_back():
    before = random.getstate(), np.random.get_state()[1].tolist()
    check_env(Walk, {"bug": "global generator"}, seconds=0.1)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize("env", [3, lambda: "CartPole-v1", "NoSuchEnv-v0"])
def test_what_is_no_environment_is_refused(env):
    with pytest.raises((TypeError, ValueError), match=r"no environment|not found"):
        check_env(env)


@pytest.mark.parametrize(("bug", "status"), [("null", 0), ("limit", 0), ("units", 1)])
def test_the_command_prints_json_and_fails_on_a_warning(bug, status):
    arguments = ["check", f"{__name__}:Walk", "--env-config", f"{{bug: {bug}}}", "--seconds", "0.2"]
    done = CliRunner().invoke(app, [*arguments, "--json"])
    findings = json.loads(done.stdout)["findings"]
    assert (done.exit_code, len(findings)) == (status, int(bug != "null"))
    assert all(each.keys() >= {"check", "severity", "message"} for each in findings)


def test_train_checks_the_environment_before_it_starts_ray(monkeypatch, tmp_path):
    monkeypatch.setattr("rl_metrics_plugin.cli.train._start_ray", lambda *_: sys.exit(7))
    config = "{env_config: {bug: units}, num_workers: 0}"
    arguments = [
        "--run",
        "APPO",
        "--env",
        f"{__name__}:Walk",
        "--config",
        config,
        "-o",
        str(tmp_path),
    ]
    done = CliRunner().invoke(app, ["train", *arguments])
    assert (done.exit_code, "outside_space" in done.stderr) == (7, True)


@pytest.mark.parametrize("bug", ["reused", "leak", "extra key", "float64", None])
def test_the_audit_names_a_bug_that_harms_training(bug, tmp_path, warned):
    config = {"env": Walk, "env_config": {"bug": bug}, "num_workers": 0, "num_envs_per_worker": 2}
    trainer = APPO(config=config | {"min_sample_timesteps_per_iteration": 1})
    with attach(trainer, logdir=tmp_path) as run:
        trainer.train()
    named = [check for check, count in run.result["rl"]["health"]["checks"].items() if count]
    assert named == ([] if bug in ("float64", None) else [BUGS[bug][0]])
    assert len(warned()) == len(named)
