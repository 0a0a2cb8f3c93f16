"""From a file written for RLlib to actions in onnxruntime, through the installed command."""

import json
import subprocess

import gymnasium as gym
import pytest

from rl_metrics_plugin.trainer import checkpoint
from tests.board import Run
from tests.cli.test_policies import ALLOW
from tests.cli.test_train import PIPES, PROGRAM
from tests.stored.files import command, files

FILE = """
dial:
  env: tests.cli.test_policies:Dial
  run: APPO
  checkpoint_freq: 1
  stop:
    num_env_steps_sampled_lifetime: 1000
  config:
    num_rollout_workers: 0
    num_envs_per_worker: 8
    sample_batch_size: 8
    train_batch_size: 64
    timesteps_per_iteration: 256
    lr: [[0, 0.003], [10000, 0.001]]
    batch_mode: truncate_episodes
    log_level: WARN
    seed: 0
    evaluation_interval: 2
    evaluation_config: {explore: false}
    record_video: true
    model: {fcnet_hiddens: [16], fcnet_activation: linear}
"""


def test_a_dry_run_needs_no_ray_and_says_what_the_run_would_need(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", None)
    large = FILE.replace(
        "workers: 0", "workers: 640\n    num_learners: 8\n    num_gpus_per_learner: 1"
    )
    (tmp_path / "e.yaml").write_text(large)
    done = command("train", "-f", tmp_path / "e.yaml", "--dry-run", "-o", tmp_path / "out")
    assert done.exit_code == 0, done.output
    for expected in (
        "training until rl/step reaches 1,000",
        "sample_batch_size becomes rollout_fragment_length: 8",
        "Without effect here: batch_mode, log_level.",
        "network: policy: dense 16; value: dense 16",
        "a trial needs 641 CPUs and 8 GPUs. This machine has",
        "* rollout_fragment_length: 8\n",
        "  gamma: 0.99\n",
    ):
        assert expected in done.stdout
    assert not (tmp_path / "out").exists()


def test_each_problem_of_a_file_gets_its_line(tmp_path):
    bad = FILE.replace("truncate_", "complete_").replace("seed", "sed").replace("linear", "gelu")
    (tmp_path / "e.yaml").write_text(bad.replace("freq: 1", "freq: often"))
    done = command("train", "-f", tmp_path / "e.yaml")
    assert done.exit_code == 2
    assert sorted(int(line.split(":")[2]) for line in done.stderr.splitlines()) == [5, 15, 17, 21]


@pytest.mark.ray
def test_train_go_on_evaluate_record_export_and_act(tmp_path):
    def run(*arguments, status=0):
        done = subprocess.run([PROGRAM, *arguments], cwd=tmp_path, **PIPES)
        assert done.returncode == status, done.stdout
        assert "Traceback" not in done.stdout
        return done.stdout

    (tmp_path / "e.yaml").write_text(FILE)
    assert run("train", "-f", "e.yaml").count("This config is RLlib's") == 1
    (first,) = tmp_path.glob("results/dial/rl_metrics_*")
    kept = sorted(file.parent.name for file in first.glob("*/checkpoint.pt"))
    assert kept == ["best_checkpoint", "checkpoint_000002", "checkpoint_000003"]
    assert len(Run(first).steps("evaluation/video")) == 3

    before, best = files(first.parent), checkpoint.read(first / "best_checkpoint")
    (tmp_path / "e.yaml").write_text(FILE.replace("1000\n", "2000\n"))
    refused = command("train", "-f", tmp_path / "e.yaml", "--resume", "-o", tmp_path / "results")
    assert (refused.exit_code, "the stop has changed" in refused.stderr) == (2, True)
    assert f"--from {first.parent}" in refused.stderr

    options = "--stop", "{rl/step: 2000}", "--config", "{lr: 0.002}", ALLOW
    assert "with the best score" in run("train", "--from", "results/dial", *options)
    assert files(first.parent) == before
    (second,) = tmp_path.glob("results/dial.2/rl_metrics_*")
    steps = Run(second).steps("sampling/return_mean")
    assert 0 < steps[0] - best["progress"]["steps"] < 400
    assert steps[-1] >= 2000
    assert Run(second).values("learner/default_policy/learning_rate")[0] == pytest.approx(0.002)

    printed = run("evaluate", "results/dial.2", "--json", "--video", "dial.mp4", ALLOW)
    assert json.loads(printed[printed.index("{") :])["return_mean"] == 5
    assert (tmp_path / "dial.mp4").stat().st_size > 0

    onnxruntime = pytest.importorskip("onnxruntime")
    run("export", "results/dial.2", "-o", "policy.onnx", ALLOW)
    observations = gym.vector.utils.batch_space(gym.spaces.Box(0, 4, (1,)), 7).sample()
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(["actions"], {"obs": observations})[0].tolist() == [1] * 7
