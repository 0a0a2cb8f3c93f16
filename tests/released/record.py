"""Freezes what the installed release stores and promises: `python -m tests.released.record`.

Run it once for each release. It writes a folder named after the version, which never changes again.
"""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from examples.local_only import keep_ray_local

keep_ray_local()
os.environ.update(PYTHONPATH=str(Path(__file__).parents[2]), RECORDING="1")

import ray  # noqa: E402
from ray import tune  # noqa: E402

import rl_metrics_plugin as plugin  # noqa: E402
from tests.board import Run  # noqa: E402
from tests.released import cases  # noqa: E402


def record_trainers(folder):
    """For each: a run's logs, a checkpoint from its middle, and one from a restored iteration."""
    expected = {}
    for name in cases.TRAINERS:
        trainer, restored, own = cases.bundled(name), cases.bundled(name), folder / name
        with plugin.attach(trainer, logdir=own / "logs"):
            result = [trainer.train() for _ in range(2)][-1]
            trainer.save(str(own / "saved"))
            trainer.train()
        restored.restore(str(own / "saved"))
        step = restored.train()["rl"]["step"]
        restored.save(str(own / "trained_on"))
        expected[name] = {
            "rl": result["rl"],
            "step_after_restore": step,
            "actions": {p: cases.actions(own / "saved", p) for p in result["rl"]["learner"]},
        }
    return expected


def record_dumps(folder):
    poisoned = {"env": cases.Poisoned}
    trainers = {
        "bundled": lambda: cases.bundled("appo_scaled", **poisoned),
        "custom_model": lambda: cases.bundled(
            "impala", **poisoned, model={"custom_model": cases.Linear}
        ),
        "rllib_new": cases.rllib_ppo("new", cases.Poisoned)
        .callbacks(on_train_result=plugin.on_train_result)
        .build_algo,
        "rllib_old": cases.rllib_ppo("old", cases.Poisoned).build_algo,
        "sampler": cases.rllib_ppo("new", cases.Poisoned, observation=True).build_algo,
    }
    expected = {}
    for name, build in trainers.items():
        trainer = build()
        with plugin.attach(trainer, logdir=folder / name, callbacks=[plugin.DebugHooks()]):
            while not list(folder.glob(f"{name}/dumps/*")):
                with suppress(ValueError, RuntimeError):  # A NaN crashes RLlib after the dump.
                    trainer.train()
        trainer.stop()
        finding = vars(plugin.explain(folder / name)[0])
        expected[name] = {k: v for k, v in finding.items() if k not in ("dump", "text")}
    return expected


def record_tuner(folder):
    """An experiment that failed in its third iteration, with an option set on every callback."""
    callbacks = [
        plugin.NormalizeStats(),
        plugin.StepZero(episodes=3),
        plugin.GradientSnapshots(layer_interval=None),
        plugin.DebugHooks(
            [*plugin.DEFAULT_RULES, plugin.Rule("all", cases.always, ())], max_dumps=2
        ),
        plugin.HealthChecks(kl_spike=0, ignore=["return_fell"]),
        plugin.TensorBoardLogger(stock_tags=False),
        plugin.CSVLogger(),
    ]
    run = tune.RunConfig(
        name="tuner",
        storage_path=str(folder),
        callbacks=callbacks,
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=1),
        verbose=0,
    )
    tune.Tuner(cases.CrashesWhileRecorded, param_space=cases.SMALL, run_config=run).fit()
    (folder / "callbacks.pkl").write_bytes(pickle.dumps(callbacks))


def record_command(folder):
    """`rl-metrics train`, interrupted after its first checkpoint."""
    config = {**cases.SMALL, "min_sample_timesteps_per_iteration": 2000}
    command = [sys.executable, "-m", "rl_metrics_plugin.cli", "train", "-o", folder / "command"]
    command += ["--run", "IMPALA", "--env", "CartPole-v1", "--config", json.dumps(config)]
    with subprocess.Popen([*command, "--stop", "{training_iteration: 30}"]) as process:
        while not list(folder.glob("command/*/*/checkpoint_*/checkpoint.pt")):
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.2)
        process.send_signal(signal.SIGINT)


def record_api(folder, scratch):
    keys, tags = {}, {}
    for name, build in cases.KINDS.items():
        trainer = build()
        with plugin.attach(trainer, logdir=scratch / name) as attachment:
            result = trainer.train()
        trainer.stop()
        keys[name] = cases.result_keys(result)
        tags[name] = sorted(t for t in Run(scratch / name).tags() if not t.startswith("ray/"))
    metrics = plugin.Metrics.from_result(result)
    (folder / "metrics.pkl").write_bytes(pickle.dumps(metrics))
    returned = cases.returned_objects(folder, attachment, metrics)
    return {
        "names": sorted(plugin.__all__),
        "signatures": cases.signatures(),
        "attributes": {name: cases.attributes(each) for name, each in returned.items()},
        "flags": cases.flags(),
        "result_keys": keys,
        "tags": tags,
    }


def main():
    folder = Path("/tmp/released")  # Pickles hold this path, so it is the same everywhere.
    folder.mkdir()
    record_command(folder)
    ray.init(num_cpus=2, include_dashboard=False)
    expected = {
        "versions": {"python": sys.version_info[:2], "ray": ray.__version__},
        "trainers": record_trainers(folder / "trainers"),
        "dumps": record_dumps(folder / "dumps"),
    }
    record_tuner(folder)
    hooked = cases.rllib_ppo("new").callbacks(on_train_result=plugin.on_train_result).build_algo()
    hooked.train()
    hooked.save(str(folder / "rllib_with_hook"))
    api = record_api(folder, Path.home() / "scratch")
    for name, contents in (("expected", expected), ("api", api)):
        (folder / f"{name}.json").write_text(json.dumps(contents, indent=1) + "\n")
    prefix = sys.base_prefix.encode()
    for file in folder.rglob("basic-variant-state*"):  # Tune pickles where Python is installed.
        file.write_bytes(file.read_bytes().replace(prefix, b"/usr".ljust(len(prefix), b"/")))
    shutil.move(folder, Path(__file__).with_name(plugin.__version__))


if __name__ == "__main__":
    main()
