"""The watchdog: its verdicts on made-up sightings, and then on loops that really hang."""

import pdb
import queue
import subprocess
import sys
import threading
import time

import gymnasium as gym
import pytest
import torch
from stable_baselines3 import PPO

from rl_metrics_plugin import Logger, StallWatchdog, attach, default_callbacks
from rl_metrics_plugin.run.stalls.sentinel import Frame, Sighting, ThreadStack
from rl_metrics_plugin.run.stalls.watchdog import Watchdog
from tests.stored.files import reported

TRAIN = Frame("/work/train.py", 7, "train")
STEP = Frame("/work/env.py", 42, "step")
EVALUATE = Frame("/work/train.py", 20, "evaluate")
BARRIER = Frame("/x/site-packages/torch/distributed/distributed_c10d.py", 9, "barrier")
PDB = Frame(pdb.__file__, 1, "interaction")


class MadeUpRun:
    """One process, on a clock that the test turns."""

    def __init__(self, timeout_s=None):
        self.now = 0
        self.frozen_stack = []
        self.watchdog = Watchdog(timeout_s, self, clock=lambda: self.now)
        self._moved_at = 0

    def sightings(self):
        return [self._sighting]

    def stacks_of_silent(self, last):
        return self.frozen_stack

    def spend(self, seconds, *frames, moves=False, answers=True):
        """Return the second, counted from now, and the event of each verdict."""
        events = []
        for second in range(1, seconds + 1):
            self.now += 1
            self._moved_at = self.now if moves else self._moved_at
            step_s = second if STEP in frames and not moves else 0
            thread = ThreadStack("MainThread", 1, [*frames, TRAIN], step_s)
            if answers:
                quiet_s = self.now - self._moved_at
                self._sighting = Sighting("the trial", self.now, quiet_s, "", 0, None, [thread])
            if event := self.watchdog.check():
                events.append((second, event))
        return events

    def iterate(self, times, seconds):
        for step in range(1, times + 1):
            assert self.spend(seconds) == []
            self.watchdog.note_result(100 * step)
        return self


@pytest.mark.parametrize(("pace_s", "limit_s"), [(1, 60), (50, 250)])
def test_a_stall_is_judged_by_the_runs_own_pace_and_told_once(pace_s, limit_s):
    ((second, event),) = MadeUpRun().iterate(5, pace_s).spend(2000, STEP)
    assert limit_s <= second <= limit_s + 5
    assert (event.kind, event.step, event.severity) == ("stall", 500, "error")
    assert "the trial: step (/work/env.py:42)" in event.text


def test_a_run_that_goes_on_has_recovered_and_may_pause_as_long_again():
    run = MadeUpRun().iterate(3, 1)
    assert len(run.spend(100)) == 1
    run.watchdog.note_result(400)
    assert [event.kind for _, event in run.spend(100)] == ["recovery"]


@pytest.mark.parametrize(
    ("frames", "moves"), [([STEP], True), ([EVALUATE], False), ([PDB], False), ([PDB, STEP], False)]
)
def test_steps_an_evaluation_or_a_debugger_are_no_stall_and_set_no_pace(frames, moves):
    run = MadeUpRun().iterate(3, 1)
    assert run.spend(3000, *frames, moves=moves) == []
    run.iterate(1, 1)
    assert len(run.spend(120)) == 1


@pytest.mark.parametrize(
    "frames",
    [
        [STEP, EVALUATE],
        [BARRIER, EVALUATE],
        [TRAIN, PDB],
        [EVALUATE._replace(function="train_and_evaluate")],
    ],
)
def test_a_hang_within_an_evaluation_or_under_python_m_pdb_is_a_stall(frames):
    assert len(MadeUpRun().iterate(3, 1).spend(100, *frames)) == 1


def test_one_hung_environment_is_a_stall_although_results_go_on():
    run = MadeUpRun(timeout_s=20).iterate(3, 1)
    check = run.watchdog.check
    run.watchdog.check = lambda: run.watchdog.note_result(300) or check()
    ((_, event),) = run.spend(100, STEP)
    assert "One step of an environment has lasted" in event.text


@pytest.mark.parametrize(
    ("frames", "told"),
    [
        ([STEP], ["env.py:42"]),
        (None, ["no answer"]),
        ([Frame("pydevd.py", 1, "do_wait_suspend")], []),
    ],
)
def test_a_process_that_does_not_answer_is_asked_for_its_stacks(frames, told):
    run = MadeUpRun().iterate(3, 1)
    run.frozen_stack = [ThreadStack("MainThread", 1, frames)] if frames else []
    texts = [event.text for _, event in run.spend(500, answers=False)]
    assert len(texts) == len(told)
    assert all(part in text for part, text in zip(told, texts, strict=True))


class Heard(Logger):
    def __init__(self):
        self.events = queue.Queue()

    def on_event(self, run, event):
        if event.name == "stall":
            self.events.put(event)


class Hanging(gym.Wrapper):
    """Its 100th step waits until the watchdog has spoken."""

    def __init__(self, heard):
        super().__init__(gym.make("CartPole-v1"))
        self.heard = heard
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 100:
            self.event = self.heard.events.get(timeout=60)
        return super().step(action)


def test_the_event_names_the_line_at_which_an_environment_of_sb3_hangs(tmp_path):
    env = Hanging(heard := Heard())
    model = PPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1)
    callbacks = [*default_callbacks(step_zero=False, health=False), StallWatchdog(1), heard]
    with attach(model, logdir=tmp_path, callbacks=callbacks):
        model.learn(128)
    line = Hanging.step.__code__.co_firstlineno + 3
    assert f"step ({__file__}:{line})" in env.event.text
    assert (env.event.step, env.steps) == (96, 128)
    assert not [each for each in threading.enumerate() if each.name == "rl-metrics-watchdog"]


def test_a_real_loop_stalls_only_when_nothing_moves(tmp_path):
    class Slow:
        def step(self, action):
            time.sleep(0.05)

    heard = Heard()
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    # A first report imports for seconds in this very thread, which would end the stall.
    with attach(model, optimizer=optimizer, logdir=tmp_path / "earlier") as run:
        run.report(10)
    reported(tmp_path / "earlier")
    tmp_path /= "stalled"
    callbacks = [*default_callbacks(), StallWatchdog(0.6), heard]
    with attach(model, optimizer=optimizer, logdir=tmp_path, callbacks=callbacks) as run:
        run.report(10)
        for _ in range(25):
            Slow().step(0)
        assert heard.events.empty()
        assert "no progress" in heard.events.get(timeout=60).text
        assert "It waits here" in reported(tmp_path)["stall"]
        run.report(20)
        assert heard.events.get(timeout=60).kind == "recovery"


def test_sampling_a_running_threads_stack_does_not_crash_the_process():
    command = [sys.executable, "-m", "tests.run.stack_race", "2000"]
    assert subprocess.run(command, timeout=120).returncode == 0
