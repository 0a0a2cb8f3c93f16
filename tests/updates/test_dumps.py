import io
import json
import math
import pickle
import random
import socket
import zipfile

import numpy as np
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, scalar_dtypes
from pyarrow.fs import FSSpecHandler, PyFileSystem

from rl_metrics_plugin import DEFAULT_RULES, Rule, explain
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.updates.dumps.format import Archive, read_archive
from tests.planted import dumps
from tests.updates.bench import Bench

PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
TENSORS = st.builds(
    lambda values, dtype: torch.tensor(values).to(dtype),
    st.lists(st.integers(0, 100), max_size=3) | st.floats(width=16),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.bool]),
)
KEYS = st.text() | st.sampled_from(["$tensor", "../x", "a/b", 0, "0", ("a", 1)])
TREES = st.recursive(
    PLAIN | TENSORS | arrays(scalar_dtypes(), (2, 1)),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(TREES)
def test_an_archive_gives_back_what_it_was_given_within_its_size(tree):
    archive, file = Archive({"tree": tree}), io.BytesIO()
    archive.write(file)
    assert len(file.getvalue()) <= archive.size
    assert repr(read_archive(file)["tree"]) == repr(tree)


@pytest.fixture
def dump(tmp_path):
    bench = Bench(tmp_path)
    bench.update()
    bench.poison(terms={"entropy": 0.5})
    return dumps(tmp_path)[0]


def test_numpy_opens_a_dump_with_the_state_from_before_the_update(dump):
    with np.load(dump) as arrays:
        assert arrays["weights/a"].tolist() == pytest.approx([0.7, -0.4])
        assert arrays["optimizers/sgd/state/0/momentum_buffer"].tolist() == [3, 4]
        assert arrays["gradients/a"].tolist() == [3, 4]
        assert math.isnan(arrays["batch/rewards"][1])
        manifest = json.loads(arrays["manifest.json"])
    assert manifest["format_version"] == 2
    assert manifest["history"] == [{"step": 10, "loss": 3, "grad_norm": 5, "weight_norm": 1}]


def rewritten(dump, change):
    with zipfile.ZipFile(dump) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest, members)
    with zipfile.ZipFile(dump, "w") as archive:
        for name, data in {**members, "manifest.json": json.dumps(manifest)}.items():
            archive.writestr(name, data)
    return dump


def test_damage_anywhere_gives_a_clear_error_or_the_same_answer(dump):
    whole, expected, rng = dump.read_bytes(), str(explain(dump)), random.Random(0)
    refusals = []
    for attempt in range(150):
        place = rng.randrange(len(whole))
        flipped = whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :]
        dump.write_bytes(whole[:place] if attempt % 5 == 0 else flipped)
        try:
            assert str(explain(dump)) == expected
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 100
    assert all(each.startswith(f"{dump} is damaged") for each in refusals)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, _: manifest.update(format_version=3), "format version 3.*Upgrade"),
        (lambda manifest, _: manifest.pop("batch"), "is damaged.*batch"),
        (lambda manifest, _: manifest.update(history=3), "is damaged"),
        (lambda _, members: members.pop("weights/a.npy"), "is damaged.*weights/a"),
    ],
)
def test_a_dump_that_is_not_as_we_write_it_is_refused(dump, change, message):
    with pytest.raises(ValueError, match=message):
        explain(rewritten(dump, change))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_reading_runs_no_pickled_code(dump, tmp_path):
    def plant(manifest, members):
        array = io.BytesIO()
        np.save(array, np.array([Touch(tmp_path / "ran")]), allow_pickle=True)
        members["weights/a.npy"] = array.getvalue()

    with pytest.raises(ValueError, match="is damaged"):
        explain(rewritten(dump, plant))
    dump.write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    with pytest.raises(ValueError, match="is no dump"):
        explain(dump)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("limits", "kept"), [({"max_dumps": 3}, 3), ({"max_dump_bytes": 0}, 1), ({}, 10)]
)
def test_dumps_are_capped_across_restarts_and_the_first_is_kept(tmp_path, limits, kept, warned):
    for _ in range(2):
        bench = Bench(tmp_path, cooldown_s=0, **limits)
        for _ in range(7):
            bench.poison()
    assert len(dumps(tmp_path)) == kept
    assert (tmp_path / "dumps/step-0000000010_update-0000001_p_tower-0_non_finite.npz").exists()
    assert "No dump: " in warned()[-1]
    assert "max_dump" in warned()[-1]


def test_the_first_update_is_kept_on_every_tower_and_the_guilty_one_is_blamed(tmp_path):
    Bench(tmp_path, max_dumps=1).update([math.nan, 0.0], loss=1.0, tower=0)
    Bench(tmp_path, max_dumps=1).poison(tower=1)
    (finding,) = explain(tmp_path)
    assert (finding.tower, finding.kind, finding.name, finding.row) == (1, "input", "rewards", (1,))


def test_a_chatty_rule_does_not_crowd_out_the_fatal_dump_or_hide_it(tmp_path):
    chatty = Rule("chatty", lambda u: u.number < 5, "dump")
    bench = Bench(tmp_path, [chatty, *DEFAULT_RULES], cooldown_s=0, max_dumps=2)
    for _ in range(5):
        bench.update()
    bench.poison()
    told = explain(tmp_path)
    assert [(finding.step, finding.kind) for finding in told] == [(10, "none"), (60, "input")]
    assert str(told).endswith("Dumps of later firings: 1.")
    dumps(tmp_path)[0].write_bytes(b"")
    assert [finding.step for finding in explain(tmp_path)] == [20, 60]
    assert "is damaged" in str(explain(tmp_path))


def test_a_damaged_dump_gives_way_to_the_next_of_its_rule(tmp_path):
    bench = Bench(tmp_path, cooldown_s=0)
    bench.poison()
    bench.poison()
    dumps(tmp_path)[0].write_bytes(b"PK")
    told = explain(tmp_path)
    assert [finding.step for finding in told] == [20]
    assert f"{dumps(tmp_path)[0]} is damaged" in str(told)


def test_an_update_number_that_an_earlier_attempt_has_used_hides_no_nan(tmp_path):
    Bench(tmp_path, [Rule("chatty", lambda u: True, "dump")]).update()
    restored = Bench(tmp_path)
    restored.watcher.step = 500
    restored.poison()
    assert [(each.step, each.kind) for each in explain(tmp_path)] == [(10, "none"), (510, "input")]


def test_a_dump_on_another_node_names_its_host(tmp_path, warned, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7")
    bench.poison()
    assert warned()[0].endswith(".npz\nThat path is on the host node-7.")


class Memory(MemoryFileSystem):
    is_full = False

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)
        if self.is_full:
            file.write = lambda data: (_ for _ in ()).throw(OSError("No space left on device"))
        return file


def test_any_filesystem_serves_and_a_failed_write_leaves_nothing(tmp_path, warned):
    memory, trial = Memory(), f"/{tmp_path.name}/trial"
    filesystem = PyFileSystem(FSSpecHandler(memory))
    bench = Bench(StoragePath.of(trial, filesystem), cooldown_s=0)
    memory.is_full = True
    assert bench.poison()
    assert memory.ls(f"{trial}/dumps") == []
    assert f"memory://{trial}/dumps/step-" in warned()[0]
    assert "cannot be written: No space left" in warned()[0]
    assert "Column rewards" in warned()[1]
    memory.is_full = False
    bench.poison()
    assert explain(f"/{tmp_path.name}", filesystem=filesystem)[0].step == 20
