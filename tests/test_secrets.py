"""Secrets are masked in all that is made to be shared, and other settings are left alone."""

import json
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_metrics_plugin import attach, replay
from rl_metrics_plugin.common import secrets
from rl_metrics_plugin.common.secrets import MASK, masked, masked_text
from rl_metrics_plugin.updates.dumps.format import pickle_code, unpickle_code
from tests.released.cases import Poisoned, rllib_ppo
from tests.stored.files import CLEAN, command, files, store

SECRET = "made-up-0123456789"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", set())


@pytest.mark.parametrize(
    "key",
    [
        "api_key",
        "apiKey",
        "API-KEY",
        "apikey",
        "OPENAI_KEY",
        "token",
        "hf_token",
        "accessToken",
        "password",
        "dbpassword",
        "db_pass",
        "aws_secret_access_key",
        "client_secret",
        "Authorization",
        "credentials",
        "license_key",
        "tokens",
        "token_prod",
    ],
)
def test_a_value_under_a_secrets_key_is_masked(key):
    assert masked({"env_config": [{key: SECRET}]}) == {"env_config": [{key: MASK}]}


@pytest.mark.parametrize(
    "config",
    [
        {"obs_key": "pixels", "action_mask_key": "mask", "num_keys": 3, "key": "red"},
        {"max_tokens": 5000, "pad_token": "<pad>", "eos_token_id": 50256, "tokenizer": "gpt2"},
        {"secret_door": True, "reward_per_token": 0.1, "secret": 7, "author": "me"},
        {"url": "https://host:8080/a?b=c", "mail": "me@host", "map": "#***#", "password": None},
        {"tokens": ["go", "left"], "token_file": "/data/tokens_2026_v10.txt", "n_tokens": 50_000},
        {"actions": ["pass", "shoot"], "link": "https://host:8080/@me", "ssh": "ssh://git@host/a"},
        {"items": [{"name": "door", "value": "red"}], "note": "Bad token: expected a number"},
        {"command": "sim --token-limit 5000 --password --fast"},
    ],
)
def test_other_settings_are_left_alone(config):
    assert masked(config) == config


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("postgres://me:p@ss:1@host/db", f"postgres://me:{MASK}@host/db"),
        ("redis://:pw@host", f"redis://:{MASK}@host"),
        ("https://host/a?size=3&token=abc&b=1", f"https://host/a?size=3&token={MASK}&b=1"),
        ("Server=a;Password=b;Port=1", f"Server=a;Password={MASK};Port=1"),
        (["sim", "--api-key", "abc", "--fast"], ["sim", "--api-key", MASK, "--fast"]),
        (
            {"auth": ("me", "pw"), "pin_password": 123456},
            {"auth": (MASK, MASK), "pin_password": MASK},
        ),
        (
            "with kwargs ({'api_key': 'a b', 'n': '2'})",
            f"with kwargs ({{'api_key': '{MASK}', 'n': '2'}})",
        ),
        ("Client(token='abc')", f"Client(token='{MASK}')"),
        ("amqp://me:a/b#c@d@host/queue", f"amqp://me:{MASK}@host/queue"),
        (f"https://{SECRET}@host/a.git", f"https://{MASK}@host/a.git"),
        ("Authorization: Bearer abcdefgh", f"Authorization: Bearer {MASK}"),
        ("curl -H 'X-API-Key: k3y-abc' host", f"curl -H 'X-API-Key: {MASK}' host"),
        ("{'pin_password': 48151623, 'n': 2}", f"{{'pin_password': {MASK}, 'n': 2}}"),
        ("sim --password 'a b' --fast", f"sim --password '{MASK}' --fast"),
        ("sim --api-key abc --fast", f"sim --api-key {MASK} --fast"),
        ([["X-Api-Key", SECRET], ["Accept", "a/b"]], [["X-Api-Key", MASK], ["Accept", "a/b"]]),
        ([{"name": "DB_PASSWORD", "value": "abc"}], [{"name": "DB_PASSWORD", "value": MASK}]),
    ],
)
def test_a_secret_within_a_value_is_masked(value, expected):
    assert masked(value) == expected


_TEXTS = st.lists(
    st.sampled_from([*"ab1 :/@=&'\"\\", "token", "://", "': '", "--", ": Bearer "])
).map("".join)


@given(_TEXTS)
def test_masking_twice_is_masking_once(text):
    secrets._remembered.clear()
    once = masked_text(text)
    secrets._remembered.clear()
    assert masked_text(once) == once


def test_a_pickle_loses_a_secret_wherever_it_is_and_the_original_keeps_it():
    secret = SECRET
    config = SimpleNamespace(creator=lambda: secret, env_config={"api_key": secret, "n": 3})
    pickled = pickle_code(config)
    loaded = unpickle_code(pickled)
    assert SECRET.encode() not in pickled
    assert (loaded.creator(), loaded.env_config) == (MASK, {"api_key": MASK, "n": 3})
    assert config.env_config["api_key"] == SECRET
    assert unpickle_code(pickle.dumps({"as": "before"})) == {"as": "before"}


def unpacked(folder):
    """The contents of each file, and of each array within a dump."""
    yield from files(folder).values()
    for dump in folder.rglob("*.npz"):
        with np.load(dump) as arrays:
            yield from (bytes(arrays[name]) for name in arrays)


@pytest.mark.parametrize("stack", ["new", "old"])
def test_rllibs_dumps_and_logs_hold_no_secret_and_still_replay(cluster, tmp_path, stack):
    algorithm = rllib_ppo(stack, Poisoned, api_key=SECRET).build_algo()
    with attach(algorithm, logdir=tmp_path):
        while not list(tmp_path.glob("dumps/*")):
            algorithm.train()
    algorithm.stop()
    config = json.loads((tmp_path / "rl_metrics_config.json").read_text())
    assert config["env_config"]["api_key"] == MASK
    assert not any(SECRET.encode() in data for data in unpacked(tmp_path))
    assert replay(tmp_path, allow_pickle=True).loss_reproduced


def test_a_loops_texts_and_its_error_hold_no_secret(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    run = attach(model, optimizer=optimizer, logdir=tmp_path)
    run.report(10, returns=[math.pi], api_key=SECRET, server=f"ws://me:{SECRET}@host")
    with pytest.raises(PermissionError), run:
        raise PermissionError(f"{SECRET} has expired")
    assert not any(SECRET.encode() in data for data in unpacked(tmp_path))
    assert (
        f"It has crashed: PermissionError: {MASK} has expired" in command("report", tmp_path).stdout
    )


def test_the_page_and_the_converted_curves_of_a_tuners_trials_hold_no_secret(tmp_path):
    for number in range(2):
        store(tmp_path / f"runs/{number}", "progress.csv", CLEAN)
        params = {"lr": number, "env_config": {"api_key": f"{SECRET}{number}"}}
        (tmp_path / f"runs/{number}/params.json").write_text(json.dumps(params))
        (tmp_path / f"runs/{number}/error.txt").write_text(f"OSError: {SECRET}{number} is refused")
    printed = [
        command("report", tmp_path / "runs", "--html", tmp_path / "out/page.html"),
        command("convert", tmp_path / "runs", "-o", tmp_path / "out/curves"),
        command("compare", tmp_path / "runs", "--json"),
        command("report", tmp_path / "runs"),
    ]
    assert [(done.exit_code, SECRET in done.output) for done in printed] == [(0, False)] * 4
    assert MASK in (tmp_path / "out/page.html").read_text()
    assert not any(SECRET.encode() in data for data in unpacked(tmp_path / "out"))


def test_a_uri_that_cannot_be_opened_is_named_without_its_password():
    done = command("report", f"nowhere://me:{SECRET}@host/runs")
    assert (done.exit_code, SECRET in done.output, MASK in done.output) == (2, False, True)
