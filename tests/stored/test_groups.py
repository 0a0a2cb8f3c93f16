"""Runs are seeds of one config only on evidence, which is read from wherever it lies."""

import argparse
import itertools
import json

import pytest
import torch

from rl_metrics_plugin import attach, load_runs
from tests.stored.files import command, curve, store, write_events
from tests.stored.test_compare import compared, trial

SB3 = "rollout/ep_rew_mean"
TWO_RATES = [(lr, seed, final + seed) for lr, final in ((0.001, 99), (0.1, 9)) for seed in range(3)]


def sizes(*arguments):
    return sorted(len(group["trials"]) for group in compared(*arguments)["groups"])


def in_tune(root, number, lr, seed, final):
    name = f"PPO_Toy-v0_abcde_0000{number}_{number}_lr={lr:.4f},seed={seed}_2025-01-01_00-00-00"
    steps = curve("ray/tune/num_env_steps_sampled_lifetime", 1000, range(1, 11))
    write_events(root / name, steps + curve("ray/tune/episode_reward_mean", final, range(1, 11)))


def in_cleanrl(root, number, lr, seed, final):
    table = f"|param|value|\n|-|-|\n|seed|{seed}|\n|learning_rate|{lr}|\n|track|{number == 1}|"
    folder = root / f"Toy-v0__ppo__{seed}__170000000{number}"
    write_events(folder, [("charts/episodic_return", 1000, final)], ("hyperparameters", table))


def in_tianshou(root, number, lr, seed, final):
    arguments = f"Namespace(task='Toy-v0', seed={seed}, lr={lr}, net=<Net at 0x{number}>)"
    write_events(
        root / str(number),
        curve("test/reward", final) + curve("test/length", 9),
        ("args", arguments),
    )


def in_the_zoo(root, number, lr, seed, final):
    folder = root / f"ppo/Toy-v0_{number}/Toy-v0"
    start = "!!python/object/apply:collections.OrderedDict\n- "
    store(folder, "args.yml", f"{start}[[algo, ppo], [seed, {seed}], [log_folder, x{number}]]")
    store(folder, "config.yml", f"{start}[[learning_rate, {lr}]]")
    write_events(folder / "PPO_1", curve(SB3, final))


def in_sb3(root, number, lr, seed, final):
    write_events(root / f"PPO_{number}", [*curve(SB3, final), ("train/learning_rate", 1000, lr)])


def in_rl_games(root, number, lr, seed, final):
    store(root / str(number), "config.yaml", f"seed: {seed}\ntrain: {{lr: {lr}}}")
    write_events(root / f"{number}/summaries", curve("rewards/step", final))


def in_sample_factory(root, number, lr, seed, final):
    config = {"lr": lr, "seed": seed, "experiment": str(number), "cli_args": {"x": number}}
    store(root / str(number), "config.json", json.dumps(config))
    write_events(root / f"{number}/.summary/0", curve("reward/reward", final))


def in_unity(root, number, lr, seed, final):
    text = f"behaviors: {{Walker: {{lr: {lr}}}}}\nenv_settings: {{seed: -1}}\nrun_id: r{number}"
    store(root / str(number), "configuration.yaml", text)
    write_events(root / f"{number}/Walker", curve("Environment/Cumulative Reward", final))


def in_spinning_up(root, number, lr, seed, final):
    config = {"pi_lr": lr, "seed": seed, "logger_kwargs": {"output_dir": str(number)}}
    store(root / f"ppo{number}", "config.json", json.dumps(config))
    store(root / f"ppo{number}", "progress.txt", f"AverageEpRet\tTotalEnvInteracts\n{final}\t9\n")


def in_own_loop(root, number, lr, seed, final):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    config = argparse.Namespace(lr=lr, seed=seed, api_key=f"made-up-secret-{number}")
    with attach(model, optimizer=optimizer, logdir=root / str(number), config=config) as run:
        run.report(1000, returns=[final])
    assert "made-up" not in (root / f"{number}/rl_metrics_config.json").read_text()


@pytest.mark.parametrize(
    "write", [value for name, value in dict(vars()).items() if name[:3] == "in_"]
)
def test_two_rates_with_three_seeds_are_two_configs(tmp_path, write):
    for number, run in enumerate(TWO_RATES):
        write(tmp_path, number, *run)
    groups = compared(tmp_path)["groups"]
    assert [(len(each["trials"]), each["mean"]) for each in groups] == [(3, 100), (3, 10)]
    assert [list(each["config"].values()) for each in groups] == [[0.001], [0.1]]


@pytest.mark.parametrize(
    ("folders", "groups"),
    [
        (["PPO_1", "PPO_2", "PPO_18"], [1, 1, 1]),
        (["batch_64", "batch_128"], [1, 1]),
        (["big/seed1", "big/seed2", "small/0", "small/1"], [1, 1, 2]),
        (["ppo_s0", "ppo_s10", "sac_s0"], [1, 2]),
        (["Task-v0__ppo__1__1700000001", "Task-v0__ppo__2__1700000002"], [2]),
        (["Task-v0__ppo__1__1700000001", "Task-v0__ppo__1__1700000002"], [1, 1]),
        ([f"PPO_abcde_0000{n}_{n}_lr=0.0000_2025-01-01_00-00-00" for n in (0, 1)], [1, 1]),
    ],
)
def test_a_folders_name_is_evidence_only_if_it_shows_the_seed(tmp_path, folders, groups):
    for name in folders:
        write_events(tmp_path / name, [(SB3, 64, 5), ("train/learning_rate", 64, 0.001)])
    assert sizes(tmp_path) == groups


def test_the_user_can_say_what_makes_a_group(tmp_path):
    for number, name in enumerate(["big/PPO_1", "big/PPO_2", "big/A2C_1", "small/PPO_1"]):
        write_events(tmp_path / name, curve(SB3, number))
    assert sizes(tmp_path, "--group-by", "folder") == [1, 3]
    assert sizes(tmp_path, "--group-by", "name") == [1, 1, 2]
    assert set(load_runs(tmp_path, group_by="folder")["group"]) == {"folder=big", "folder=small"}
    refused = command("compare", tmp_path, "--group-by", "foldr")
    assert (refused.exit_code, "'folder'" in refused.stderr) == (2, True)


def test_a_setting_can_be_pooled_over_but_no_environment(tmp_path):
    for number, (env, lr, gamma) in enumerate([("A", 1, 1), ("A", 1, 2), ("A", 2, 1), ("B", 1, 1)]):
        trial(tmp_path / str(number), number, env=env, optimizer={"lr": lr}, gamma=gamma, seed=0)
    groups = compared(tmp_path, "--group-by", "lr")["groups"]
    assert [[each["status"] for each in g["trials"]] for g in groups] == [
        ["ok"],
        ["ok"] * 2,
        ["ok"],
    ]


def test_two_algorithms_are_no_sweep_over_the_setting_that_they_share(tmp_path):
    trial(tmp_path / "first", 2, lr=0.1, clip_param=0.2)
    trial(tmp_path / "second", 1, lr=0.2, buffer_size=100)
    assert [group["name"] for group in compared(tmp_path)["groups"]] == ["first", "second"]


def test_a_torn_config_is_named_and_its_run_stands_alone(tmp_path):
    for seed in range(3):
        trial(tmp_path / f"seed{seed}", seed, seed=seed)
    store(tmp_path / "seed0", "params.json", '{"seed": 0,')
    assert sizes(tmp_path) == [1, 2]
    assert "seed0/params.json cannot be read" in command("compare", tmp_path).stderr


def test_a_config_file_runs_nothing_and_cannot_blow_up(tmp_path):
    aliases = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))
    text = f"a0: &a0 [1]\n{aliases}x: !!python/object/apply:os.mkdir ['{tmp_path}/ran']\nseed: 7"
    write_events(store(tmp_path / "run", "config.yaml", text), curve(SB3, 1))
    assert compared(tmp_path)["groups"][0]["trials"][0]["seed"] == 7
    assert not (tmp_path / "ran").exists()


def test_a_config_of_another_kind_is_refused(tmp_path):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match="config must be a dict"):
        attach(model, optimizer=torch.optim.SGD(model.parameters(), 1), logdir=tmp_path, config=3)


def monitor(folder, name, mean, env="Toy-v0"):
    episodes = "".join(f"{mean},10,{n}\n" for n in range(1, 21))
    return store(folder, name, f'#{{"t_start": 1.0, "env_id": "{env}"}}\nr,l,t\n{episodes}')


def test_monitor_files_with_names_of_their_own_are_runs_of_their_own(tmp_path):
    names = ["ppo_seed0", "ppo_seed1", "retrieval"]
    for mean, name in enumerate(names):
        monitor(tmp_path, f"{name}.monitor.csv", mean)
    for paths in ([tmp_path], list(tmp_path.iterdir())):
        assert [group["mean"] for group in compared(*paths)["groups"]] == [2, 0.5]


def test_the_side_folders_of_one_run_are_no_further_runs(tmp_path):
    for seed in range(2):
        write_events(tmp_path / f"seed{seed}/tb/PPO_1", curve(SB3, 5 + seed))
        monitor(tmp_path / f"seed{seed}/monitor", "0.monitor.csv", 5)
        monitor(tmp_path / f"seed{seed}/eval", "monitor.csv", 9)
    assert sizes(tmp_path) == [2]


def test_a_time_in_the_name_does_not_set_seeds_apart(tmp_path):
    for seed in range(2):
        write_events(tmp_path / f"ppo/seed_{seed}/2025-01-0{seed}_10-00-00", curve(SB3, seed))
    assert sizes(tmp_path) == [2]


@pytest.mark.parametrize("envs", [("Hopper-v5", "Ant-v5"), ("hopper", "ant")])
def test_environments_that_no_config_names_are_ranked_apart_too(tmp_path, envs):
    for seed, (mean, env) in itertools.product(range(4), enumerate(envs)):
        folder = write_events(tmp_path / f"{env}/seed{seed}", curve(SB3, 9 * mean + seed))
        if env.islower():
            monitor(folder, "monitor.csv", 0, env)
    assert compared(tmp_path)["differences"] == []


def test_a_monitor_file_is_not_left_out_for_a_word_in_the_name_of_its_run(tmp_path):
    for name in ("test_run", "contest", "ppo_eval", "test_env.0"):
        monitor(tmp_path, f"{name}.monitor.csv", 5)
    trials = json.loads(command("report", tmp_path, "--json").stdout)["trials"]
    assert sorted(each["trial"].rpartition("/")[2] for each in trials) == ["contest", "test_run"]
