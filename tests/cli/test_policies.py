"""`evaluate`, `export` and the choice of a checkpoint, on policies that are trained in the test."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from scipy import stats

from rl_metrics_plugin import APPO, attach, load_policy
from rl_metrics_plugin.trainer import checkpoint
from tests.board import Run
from tests.marks import matrix
from tests.stored.files import command
from tests.test_docs import blocks_of
from tests.trainer.probes import TINY, trainer, weights

RELEASED = Path(__file__).parents[1] / "released/0.1.0"
ALLOW = "--allow-import"


class Dial(gym.Env):
    """Pays `pay` for each of five steps whose action is 1, and shows the step as a colour."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space, action_space = spaces.Box(0, 5, (1,)), spaces.Discrete(2)

    def __init__(self, pay=1, render_mode=None):
        self.pay, self.render_mode = pay, render_mode

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == 5
        return np.float32([self.steps]), self.pay * action, ended, False, {"success": action}

    def render(self):
        np.random.rand()
        return np.full((15, 20, 3), 40 * self.steps, np.uint8) if self.render_mode else None


class Blind(Dial):
    def __init__(self):
        super().__init__()


def saved(folder, iterations=1, **config):
    with trainer(APPO, TINY, **config) as built:
        for _ in range(iterations):
            built.train()
        built.save(str(folder))
    return folder


@pytest.fixture(scope="module")
def dial(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("dial"), 5, env=Dial, env_config={"pay": 2}, lr=0.003)


def evaluated(*arguments):
    done = command("evaluate", *arguments, "--json", ALLOW)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_the_greedy_policy_is_played_in_the_runs_own_environment(dial):
    greedy, changed = evaluated(dial), evaluated(dial, "--env-config", "{pay: 3}", "--episodes", 20)
    assert (greedy["return_mean"], greedy["success_rate"], greedy["episodes"]) == (10, 1, 100)
    assert (changed["return_mean"], changed["episodes"]) == (15, 20)
    random = greedy["random"]
    expected = stats.ttest_1samp(random["returns"], 0).confidence_interval()
    assert random["interval"] == pytest.approx(list(expected))
    assert expected.low < 5 < expected.high
    text = command("evaluate", dial, ALLOW).stdout
    assert "Greedy policy: mean return 10.00 in 100 episodes" in text  # They are all the same.
    assert (text.count("(95% interval"), changed["random"]["interval"]) == (1, None)


def test_exploring_follows_the_seed(tmp_path):
    folder = saved(tmp_path, env=Dial)
    first, again, other = (
        evaluated(folder, "--explore", "--seed", s)["returns"] for s in (1, 1, 2)
    )
    assert first == again != other


def test_episodes_that_are_cut_short_count_with_their_return_so_far(dial):
    cut = evaluated(dial, "--max-steps", 2, "--episodes", 40)
    assert (cut["episodes"], cut["episodes_cut_short"], cut["return_mean"]) == (40, 40, 4)
    whole = evaluated(dial, "--max-steps", 5, "--episodes", 40)
    assert (whole["episodes"], whole["episodes_cut_short"], whole["return_mean"]) == (40, 0, 10)
    assert (
        "3 were cut short"
        in command("evaluate", dial, ALLOW, "--max-steps", 2, "--episodes", 3).stdout
    )


class EndsOrNot(Dial):
    """Every other start never ends. Each step pays 1, which a wrapper then scales."""

    def reset(self, *, seed=None, options=None):
        self.is_endless = bool((seed or 0) % 2)
        return super().reset()

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 1.0, self.steps == 5 and not self.is_endless, False, {}


def scaled_ends_or_not():
    recorded = gym.wrappers.RecordEpisodeStatistics(EndsOrNot())
    return gym.wrappers.TransformReward(recorded, lambda reward: reward / 100)


def test_the_long_episodes_are_not_dropped_from_the_mean(dial):
    options = "--env", f"{__name__}:scaled_ends_or_not", "--max-steps", 25, "--episodes", 40
    played = evaluated(dial, *options)
    assert (played["return_mean"], played["episodes_cut_short"]) == ((5 + 25) / 2, 20)


@pytest.mark.parametrize("name", ["a.mp4", "deep/a.GIF"])
def test_a_video_has_a_frame_for_each_step(dial, tmp_path, name):
    evaluated(dial, "--episodes", 1, "--video", tmp_path / name)
    frames = imageio.imread(tmp_path / name, index=None)
    assert frames[:, 5, 5, 0].tolist() == pytest.approx([40, 80, 120, 160, 200], abs=4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "{dial}/nothing"], "does not exist"),
        (["export", "{empty}"], "is no checkpoint of this trainer"),
        (["train", "--from", "{empty}"], "is no checkpoint of this trainer"),
        (["evaluate", "{dial}", "--env", "CartPole-v1"], "its observation space is Box(4,)"),
        (["evaluate", "{dial}", "--env", "Nothing-v0"], "is not found"),
        (["evaluate", "{dial}", "--env-config", "{{fee: 1}}"], "has raised TypeError"),
        (["evaluate", "{dial}", "--env-config", "3"], "must be a mapping"),
        (["evaluate", "{dial}", "--video", "a.avi"], "must end in .mp4 or .gif"),
        (
            ["evaluate", "{dial}", "--env", f"{__name__}:Blind", "--video", "{empty}/a.mp4"],
            "render",
        ),
        (["export", "{dial}", "--policy", "other"], "one of the run's policies: default_policy"),
        (["train", "--from", "{dial}", "--stop", "{{rl/step: 100}}"], "Give a stop above that"),
        (
            ["train", "--from", "{dial}", "--config", "{{model: {{use_lstm: true}}}}"],
            "does not fit",
        ),
    ],
)
def test_bad_input_gets_one_line_and_status_2(dial, tmp_path, arguments, message):
    done = command(*(each.format(dial=dial, empty=tmp_path) for each in arguments), ALLOW)
    assert done.exit_code == 2, done.output
    assert message in done.stderr.splitlines()[-1]
    assert (
        done.stderr.count("Error: ") - done.stderr.count("TypeError: "),
        [*tmp_path.iterdir()],
    ) == (1, [])


def test_without_scores_the_logged_returns_choose_and_a_damaged_one_is_left_out(
    dial, tmp_path, warned
):
    contents = checkpoint.read(dial)
    for name, step, mean in (("a/checkpoint_1", 1, 7), ("a/checkpoint_2", 2, 3), ("b/c", 3, 5)):
        progress = {**contents["progress"], "steps": step, "recent": [(mean, 5)] * 10}
        checkpoint.write(tmp_path / name, {**contents, "progress": progress})
    assert load_policy(tmp_path).checkpoint == str(tmp_path / "a/checkpoint_1")
    assert "the best cannot be told" in warned()[0]
    assert "the training episodes before it had the highest mean return, 7.000" in warned()[0]
    assert evaluated(tmp_path / "a", "--latest", "--episodes", 1)["step"] == 2
    (tmp_path / "a/checkpoint_1/checkpoint.pt").write_bytes(b"torn")
    assert load_policy(tmp_path).checkpoint == str(tmp_path / "b/c")
    assert "is damaged" in warned()[-2]


def test_checkpoints_of_format_1_are_evaluated_and_gone_on_from(tmp_path):
    experiment = RELEASED / "command/IMPALA_CartPole-v1"
    assert evaluated(experiment, "--episodes", 2)["episodes"] == 2
    done = command("train", "--from", experiment, "--config", "{lr: 0.1}", "--dry-run")
    assert {"  * lr: 0.1", "  * train_batch_size: 32"} <= set(done.stdout.splitlines())
    bare = shutil.copytree(RELEASED / "trainers/two_policies/saved", tmp_path / "saved")
    assert "Give --env" in command("evaluate", bare).stderr
    options = "--env", "tests.released.cases:TwoAgents", "--episodes", 2
    assert len(evaluated(bare, *options)["policies"]) == 2


def test_a_run_goes_on_from_a_checkpoint_with_the_random_baseline_only(dial, tmp_path):
    before = checkpoint.read(dial)["progress"]["steps"]
    with (
        trainer(APPO, TINY, env=Dial, from_checkpoint=dial) as built,
        attach(built, logdir=tmp_path),
    ):
        result = built.train()
    assert (result["training_iteration"], list(result["rl"]["step_zero"])) == (6, ["random"])
    assert Run(tmp_path).steps("sampling/return_mean") == [result["rl"]["step"]]
    assert result["rl"]["step"] > before


def test_a_run_on_another_task_takes_over_no_return(tmp_path):
    before = saved(tmp_path / "a", env=Dial, evaluation_interval=1)
    config = {
        "env": Dial,
        "env_config": {"pay": -1},
        "evaluation_interval": 3,
        "from_checkpoint": before,
    }
    with trainer(APPO, TINY, **config) as built:
        rl = built.train()["rl"]
        built.save(str(tmp_path / "b"))
    assert (rl["evaluation"]["episodes"], rl["sampling"]["return_max"] <= 0) == (0, True)
    assert "Give one trial's folder" in command("evaluate", tmp_path).stderr


def test_videos_reach_tensorboard_and_change_no_weight(tmp_path, warned):
    evaluation = {"explore": False, "env_config": {"pay": 100}}
    outcomes = []
    for films in (False, True):
        config = {"evaluation_interval": 2, "evaluation_config": evaluation, "record_video": films}
        np.random.seed(0)
        with trainer(APPO, TINY, env=Dial, **config) as built:
            with attach(built, logdir=tmp_path / str(films)):
                steps = [built.train()["rl"] for _ in range(4)]
            outcomes.append((weights(built), np.random.rand()))
    assert outcomes[0] == outcomes[1]
    assert steps[-1]["evaluation"]["return_min"] == 500
    points = Run(tmp_path / "True").points("evaluation/video")
    assert [step for step, _ in points] == [0, steps[1]["step"], steps[3]["step"]]
    assert imageio.imread(points[0][1][2], index=None).shape == (5, 15, 20, 3)
    assert warned() == []


def test_an_environment_that_cannot_render_is_warned_of_once_and_trains(warned):
    with trainer(env=Blind, record_video=True, evaluation_interval=1) as built:
        assert built.train()["rl"]["step"] > 0
    assert ["The environment cannot render" in text for text in warned()] == [True]


class AnySpaces(gym.Env):
    def __init__(self, observations=None, actions=None, mask=None):
        self.observation_space, self.action_space, self.mask = observations, actions, mask

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        info = {} if self.mask is None else {"action_mask": np.array(self.mask, np.int8)}
        return self.observation_space.sample(), info

    def step(self, action):
        observation, info = self.reset()
        return observation, 1.0, False, False, info


class Custom(torch.nn.Module):
    def __init__(self, space, num_outputs):
        super().__init__()
        self.layer = torch.nn.Linear(space.shape[0], num_outputs + 1)

    def forward(self, observations):
        return self.layer(observations).split([self.layer.out_features - 1, 1], 1)


VECTOR = spaces.Box(-50, 90, (3,), np.float64)
MIXED = spaces.Dict(
    board=spaces.Box(0, 255, (9, 9, 2), np.uint8),
    place=spaces.Tuple([spaces.Discrete(4, start=2), VECTOR, spaces.MultiDiscrete([2, 3])]),
    action_mask=spaces.MultiBinary(8),
)
PARTS = spaces.Dict(
    a=spaces.Discrete(3, start=-1), b=spaces.Box(2, 3, (2,)), c=spaces.MultiDiscrete([2, 3])
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_config", "model"),
    [
        ({"observations": MIXED, "actions": PARTS}, {"use_lstm": True}),
        ({"observations": VECTOR, "actions": spaces.Discrete(3), "mask": [0, 1, 1]}, {}),
        matrix(
            {"observations": VECTOR, "actions": spaces.Box(-2, 5, (2, 2))}, {"custom_model": Custom}
        ),
        matrix(
            {
                "observations": spaces.Box(0, 255, (4, 40, 40), np.uint8),
                "actions": spaces.MultiBinary(3),
            },
            {},
        ),
    ],
)
def test_the_exported_model_and_the_module_act_as_the_policy_does(
    tmp_path, monkeypatch, env_config, model
):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder = saved(tmp_path / "saved", env=AnySpaces, env_config=env_config, model=model)
    monkeypatch.setattr(f"{__name__}.of_this_case", lambda: AnySpaces(**env_config), raising=False)
    options = "--env", f"{__name__}:of_this_case", ALLOW
    done = command("export", folder, "-o", tmp_path / "p.onnx", *options)
    assert done.exit_code == 0, done.output
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    custom = {"custom_model": model.get("custom_model")}
    batched, singles = (
        load_policy(folder, **custom),
        [load_policy(folder, **custom) for _ in "abcde"],
    )
    (space := gym.vector.utils.batch_space(env_config["observations"], 5)).seed(0)
    masks = [np.tile(env_config["mask"], (5, 1)) > 0] if "mask" in env_config else []
    state = [np.zeros((5, 128), np.float32)] * ("use_lstm" in model)
    for step in range(3):
        observations, info = space.sample(), {"action_mask": masks[0]} if masks else {}
        names = [each.name for each in session.get_inputs()]
        inputs = dict(zip(names, [*tree.flatten(observations), *masks, *state], strict=True))
        outputs = session.run(None, inputs)
        state = [outputs.pop()] if state else []
        rows = [tree.map_structure(lambda x, i=i: x[i], (observations, info)) for i in range(5)]
        each = [p.act(row[0], info=row[1]) for p, row in zip(singles, rows, strict=True)]
        assert all(map(env_config["actions"].contains, tree.map_structure(np.asarray, each)))
        found = [outputs, batched.act_batch(observations, info=info)]
        if step == 0:
            tensors = tree.map_structure(torch.as_tensor, [observations, *masks])
            with torch.no_grad():
                found.append(batched.module(*tensors)[0] if state else batched.module(*tensors))
        expected = tree.flatten(tree.map_structure(lambda *parts: np.stack(parts), *each))
        for actions in found:
            for theirs, ours in zip(tree.flatten(actions), expected, strict=True):
                np.testing.assert_allclose(theirs, ours, atol=1e-4)
                assert np.asarray(theirs).dtype == ours.dtype


def always_on(observation):
    return 1


def test_a_baseline_plays_the_same_seeds_and_its_verdict_needs_an_interval(
    dial, tmp_path, monkeypatch
):
    rule = next(each for each in blocks_of("trained-policy.md") if "def lean" in each)
    (tmp_path / "rules.py").write_text(f"{rule}\ndef broken(observation):\n    return 1 / 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    cartpole = saved(tmp_path / "cartpole")
    played = evaluated(cartpole, "--baseline", "rules:lean", "--episodes", 8)
    assert played["baseline"]["return_mean"] > 400 > played["return_mean"]
    same = evaluated(dial, "--baseline", f"{__name__}:always_on")["difference"]
    assert (same["mean"], same["interval"], same["verdict"]) == (0, None, "cannot tell")
    done = command("evaluate", cartpole, "--baseline", "rules:broken")
    assert (done.exit_code, "rules:broken has raised ZeroDivisionError" in done.output) == (2, True)


class Lottery(Dial):
    """An episode has a seeded luck and length. Only its first action counts, by a little."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.luck, self.steps = self.np_random.normal(0, 100), self.np_random.integers(5)
        self.gain = self.np_random.normal(self.pay, 1)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        observation, _, ended, *rest = super().step(action)
        reward, self.luck, self.gain = self.luck + self.gain * action, 0, 0
        return observation, reward, ended, *rest


def always_off(observation, info, env):
    return 0


@pytest.mark.parametrize(("pay", "verdict"), [(1, "better"), (0, "cannot tell"), (-1, "worse")])
def test_the_paired_difference_cancels_the_luck_of_a_seed(dial, pay, verdict):
    env = "--env", f"{__name__}:Lottery", "--env-config", f"{{pay: {pay}}}"
    played = evaluated(dial, *env, "--baseline", f"{__name__}:always_off")
    expected = stats.ttest_rel(played["returns"], played["baseline"]["returns"])
    assert played["difference"]["interval"] == pytest.approx(expected.confidence_interval())
    assert played["difference"]["verdict"] == verdict
    assert np.ptp(played["difference"]["interval"]) < 0.5
