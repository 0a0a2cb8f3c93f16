"""A stored file runs no code and holds no secret, and no command destroys another's file."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rl_metrics_plugin.trainer import checkpoint
from tests.board import Run
from tests.cli.test_policies import ALLOW, Dial, evaluated, saved
from tests.stored.files import CLEAN, RETURN, command, files, store

CALLS = []
SECRET = "made-up-key-0123456789"
TRAP = f"{__name__}:trap"


def trap(argument, *others, **options):
    CALLS.append(argument)
    raise RuntimeError("It was called.")


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("cartpole"))


def tampered(cartpole, folder, **settings):
    contents = checkpoint.read(cartpole)
    checkpoint.write(folder, {**contents, "settings": {**contents["settings"], **settings}})
    CALLS.clear()
    return folder


COMMANDS = {
    "evaluate": ["evaluate"],
    "export": ["export", "-o", "/nowhere/p.onnx"],
    "from": ["train", "--dry-run", "--from"],
}


@pytest.mark.parametrize("verb", COMMANDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"env": TRAP, "env_config": {"x": 1}},
        {"env": TRAP.replace(":", ".")},
        {"env": f"{__name__}:CartPole-v1"},
        {"env_wrappers": [{TRAP: {"x": 1}}]},
        {"model": {"custom_model": TRAP}},
        {"model": {"custom_encoder": TRAP}},
        {"policies": {"default_policy": {"model": {"custom_model": TRAP}}}},
    ],
)
def test_what_a_checkpoint_names_is_shown_and_not_called(cartpole, tmp_path, verb, settings):
    done = command(*COMMANDS[verb], tampered(cartpole, tmp_path, **settings))
    assert (done.exit_code, CALLS) == (2, [])
    assert f"{__name__}" in done.stderr.splitlines()[-1]
    assert "pass --allow-import" in done.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"env": {"grid_search": [TRAP]}},
        {"multiagent": {"env": TRAP}},
        {"model_config": {"custom_model": TRAP}},
        {"model.custom_model": TRAP},
        {"model": {"grid_search": [{"custom_model": TRAP}]}},
        {"model": {"choice": [{"custom_model": TRAP}]}},
        {"opponent": TRAP},
        {"lr": {"eval": f"__import__('{__name__}').cli.test_safe_files.trap()"}},
    ],
)
@pytest.mark.parametrize("also", [[], ["--config", "{model: {use_lstm: false}}"]])
def test_no_other_spelling_gets_code_past_from(cartpole, tmp_path, settings, also):
    done = command(*COMMANDS["from"], tampered(cartpole, tmp_path, **settings), *also)
    assert (done.exit_code, CALLS) == (2, [])


@pytest.mark.parametrize("verb", COMMANDS)
@pytest.mark.parametrize("consent", [[ALLOW], ["--env", TRAP]])
def test_the_flag_or_the_command_line_allows_it(cartpole, tmp_path, verb, consent):
    command(*COMMANDS[verb], tampered(cartpole, tmp_path, env=TRAP, env_config={"x": 1}), *consent)
    assert CALLS == [{"x": 1}]


def test_a_registered_environment_needs_no_flag(cartpole):
    assert command("evaluate", cartpole, "--episodes", 1).exit_code == 0
    assert command(*COMMANDS["from"], cartpole).exit_code == 0


def licensed(server=None, pay=1):
    if server["api_key"] != SECRET:
        raise PermissionError(f"{server['api_key']} is not valid")
    return Dial(pay)


def test_a_command_asks_for_a_secret_that_the_checkpoint_does_not_store(tmp_path):
    server = {"api_key": SECRET, "port": 80}
    folder = saved(tmp_path / "a", env=licensed, env_config={"server": server, "pay": 2})
    assert SECRET.encode() not in (folder / "checkpoint.pt").read_bytes()
    for arguments in COMMANDS.values():
        refused = command(*arguments, folder, ALLOW)
        assert refused.exit_code == 2
        assert "--env-config '{server: {api_key: ...}}'" in refused.stderr

    given = "--env-config", f"{{server: {{api_key: {SECRET}}}}}"
    assert evaluated(folder, *given, "--episodes", 2)["random"]["return_max"] <= 10
    dry_run = command(*COMMANDS["from"], folder, ALLOW, *given)
    assert (dry_run.exit_code, SECRET in dry_run.output) == (0, False)
    assert "{'server': {'api_key': '[masked]', 'port': 80}, 'pay': 2}" in dry_run.stdout

    wrong = command("evaluate", folder, ALLOW, "--env-config", "{server: {api_key: wrong-key-1}}")
    assert "[masked] is not valid" in wrong.stderr


def test_convert_keeps_the_curves_of_another_source_with_the_same_name(tmp_path):
    for source in ("a", "b", "a", "b"):
        trial = store(tmp_path / source / "trial", "progress.csv", CLEAN)
        assert command("convert", trial.parent, "-o", tmp_path / "curves").exit_code == 0
    folders = sorted((tmp_path / "curves").iterdir())
    assert [folder.name for folder in folders] == ["trial", "trial.2"]
    assert all(len(files(folder)) == 1 and Run(folder).points(RETURN) for folder in folders)


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
@pytest.mark.parametrize("name", ["x.pt", "x.bin"])
def test_export_never_writes_over_its_input(cartpole, tmp_path, name, flags):
    file = shutil.copy(cartpole / "checkpoint.pt", tmp_path / name)
    done = command("export", file, "-o", tmp_path / "." / name, *flags)
    assert (done.exit_code, "would destroy" in done.stderr) == (2, True)
    assert checkpoint.read(file)["algorithm"] == "APPO"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("verb", "option", "name"),
    [
        ("export", "-o", "p.onnx"),
        ("evaluate", "--video", "v.mp4"),
        ("evaluate", "--video", "v.gif"),
        ("report", "--html", "r.html"),
    ],
)
def test_a_file_is_replaced_only_from_the_same_source(tmp_path, verb, option, name):
    if verb == "export":
        pytest.importorskip("onnxruntime")
    first, output = tmp_path / "a", tmp_path / name
    saved(first, env=Dial)
    store(first, "progress.csv", CLEAN)
    second = shutil.copytree(first, tmp_path / "b")
    options = option, output, *([] if verb == "report" else [ALLOW])
    assert [command(verb, first, *options).exit_code for _ in range(2)] == [0, 0]
    before = output.read_bytes()
    refused = command(verb, second, *options)
    assert (refused.exit_code, "--overwrite" in refused.stderr) == (2, True)
    assert output.read_bytes() == before
    assert command(verb, second, *options, "--overwrite").exit_code == 0
    assert output.read_bytes() != before


class Stock(gym.Env):
    """Its space says whole numbers, but it shows a level from 0 to 1. It pays for the half."""

    observation_space, action_space = spaces.Box(0, 100, (1,), np.int64), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.random(1, np.float32)
        return self.level, {}

    def step(self, action):
        return self.level, float(action == (self.level[0] > 0.5)), True, False, {}


@pytest.mark.slow
def test_an_export_takes_the_values_that_the_environment_really_gives(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    wrappers = [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 9}}, "gymnasium.Wrapper"]
    folder = saved(tmp_path / "a", 8, env=Stock, env_wrappers=wrappers, lr=0.003)
    done = command("export", folder, "-o", tmp_path / "p.onnx", ALLOW)
    assert "on 256 observations from its environment" in done.stdout
    assert "obs is float32, since the environment's values do not fit the int64" in done.stdout
    assert "Not in the file, and so to be applied as in training: Wrapper.\n" in done.stdout
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    assert session.run(None, {"obs": np.float32([[0.1], [0.9]])})[0].tolist() == [0, 1]


def test_a_policy_that_was_trained_behind_a_running_normalizer_is_not_exported(cartpole, tmp_path):
    wrappers = ["gymnasium.wrappers.NormalizeObservation"]
    folder = tampered(cartpole, tmp_path, env_wrappers=wrappers)
    done = command("export", folder, "-o", tmp_path / "p.onnx", ALLOW)
    assert (done.exit_code, "running statistics" in done.stderr) == (2, True)


@pytest.mark.slow
def test_without_its_environment_an_export_says_that_it_was_not_checked_there(cartpole, tmp_path):
    pytest.importorskip("onnxruntime")
    folder = tampered(cartpole, tmp_path, env=TRAP)
    done = command("export", folder, "-o", tmp_path / "p.onnx", "--without-env")
    assert (done.exit_code, "not in its environment" in done.stdout, CALLS) == (0, True, [])
