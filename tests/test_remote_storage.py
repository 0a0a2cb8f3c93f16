"""The commands and `load_policy` on S3, as a moto server on loopback plays it."""

import re
import shlex
import subprocess
import sys

import pyarrow.fs
import pytest

from rl_metrics_plugin import explain, load_policy
from rl_metrics_plugin.cli.folders import RunFolder
from rl_metrics_plugin.common import storage
from rl_metrics_plugin.common.storage import StoragePath
from rl_metrics_plugin.loggers.run_folder import RunStatus
from tests.board import Run
from tests.stored.files import CLEAN, POINTS, RETURN, command, reported, store
from tests.updates.bench import Bench

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


@pytest.fixture(scope="module")
def uri():
    """Maps a path in the bucket to its URI."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    query = f"endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}&scheme=http"
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "hidden")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        creator, _ = pyarrow.fs.FileSystem.from_uri(f"s3://b?{query}&allow_bucket_creation=true")
        creator.create_dir("bucket")
        yield lambda path: f"s3://bucket/{path}?{query}"
    server.stop()


def test_report_and_convert_read_and_write_uris(uri, tmp_path):
    filesystem, _ = pyarrow.fs.FileSystem.from_uri(uri(""))
    local = store(tmp_path / "trial", "progress.csv", CLEAN)
    pyarrow.fs.copy_files(str(local), "bucket/runs/my trial", destination_filesystem=filesystem)
    assert reported(uri("runs"))["returns"] == reported(local)["returns"]

    for _ in range(2):
        assert command("convert", uri("runs"), "-o", uri("curves")).exit_code == 0
    (file,) = filesystem.get_file_info(pyarrow.fs.FileSelector("bucket/curves/my trial"))
    store(tmp_path / "copy", file.base_name, filesystem.open_input_stream(file.path).read())
    assert Run(tmp_path / "copy").points(RETURN) == POINTS


def test_the_printed_path_of_a_dump_can_be_pasted(uri, warned):
    filesystem, _ = pyarrow.fs.FileSystem.from_uri(uri(""))
    Bench(StoragePath.of("bucket/a run", filesystem)).poison()
    (pasted,) = shlex.split(re.search("Dump: (.*)", warned()[0])[1])
    assert pasted.startswith("s3://bucket/a%20run/dumps/")
    assert "hidden" not in pasted
    assert [(each.name, each.dump) for each in explain(pasted)] == [("rewards", pasted)]


@pytest.mark.parametrize("verb", ["report", "explain"])
def test_a_missing_uri_is_named(uri, verb):
    done = command(verb, uri("missing"))
    assert (done.exit_code, f"{uri('missing')} does not exist" in done.stderr) == (2, True)


def test_an_unknown_scheme_is_refused_and_makes_no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = command("train", "--run", "APPO", "--env", "CartPole-v1", "-o", "nowhere://b/x")
    assert (done.exit_code, "nowhere://b/x cannot be opened" in done.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []


def test_a_live_lock_is_respected_and_a_dead_one_blocks_nothing(uri, monkeypatch):
    monkeypatch.setattr(storage, "_RENEWAL_S", 0.5)
    output = StoragePath.of(uri("locked"))
    first = RunFolder.claim(output, "run")
    with pytest.raises(storage.FolderInUseError):
        RunFolder(first.place)
    second = RunFolder.claim(output, "run")
    assert (first.place.name, second.place.name) == ("run", "run.2")
    second.release()
    first.release()
    (first.place / f"{storage.LOCK}.dead").write_bytes(b"never renewed")
    RunFolder(first.place).release()
    assert first.place.entries() == {}


@pytest.mark.ray
def test_train_writes_to_a_uri_that_resume_report_and_load_policy_read(uri, tmp_path):
    train = [sys.executable, "-m", "rl_metrics_plugin.cli", "train", "-o", uri("results")]
    train += ["--run", "appo", "--env", "CartPole-v1", "--stop", "{training_iteration: 11}"]
    train += [
        "--config",
        "{num_workers: 0, min_sample_timesteps_per_iteration: 1, keep_best_checkpoint: false}",
    ]
    done = subprocess.run(train, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (0, []), done.stderr
    (pasted,) = shlex.split(re.search("checkpoints are in (.*)", done.stdout)[1])
    trial = StoragePath.of(pasted) / "rl_metrics_APPO"
    (trial / "checkpoint_000001").delete_folder()  # As if it was killed before its last one.
    RunStatus("running").write(trial)
    done = subprocess.run([*train, "--resume"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "goes on from step" in done.stdout) == (0, True), done.stderr
    assert (trial / "progress.csv").read_bytes().count(b"\n") == 1 + 11
    assert len((trial / "discarded").entries()) == 2
    report = reported(pasted)
    assert (report["results"], report["returns"]["random"] > 0) == (11, True)
    checkpoint = pasted.replace("?", f"/{report['trial']}/checkpoint_000000?")
    assert load_policy(checkpoint).act([0, 0, 0, 0]) in (0, 1)
