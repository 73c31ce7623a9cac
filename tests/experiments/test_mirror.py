"""The remote copy, on a folder and on a real S3 server that listens on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pytest
from dqn_toys import make_dqn
from fsspec.implementations.local import LocalFileSystem
from processes import wait_until
from toys import make_acer, read_table, score_steps, train

from asyncrl.callbacks import Callback

KEY, SECRET = "dummy-key", "dummy-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def s3(tmp_path):
    """Starts the server on demand, and gives its port."""
    if not shutil.which("rclone"):
        pytest.skip("needs rclone 1.65 or later, as an S3 server")
    (tmp_path / "store/bucket").mkdir(parents=True)
    servers, port = [], free_port()

    def start():
        flags = ["--addr", f"127.0.0.1:{port}", "--auth-key", f"{KEY},{SECRET}", "--config", ""]
        servers.append(subprocess.Popen(["rclone", "serve", "s3", *flags, tmp_path / "store"]))
        wait_until(lambda: is_listening(port))

    yield port, start
    for server in servers:
        server.kill()
        server.wait()


def start_training(outdir, port, bucket="bucket", **options):
    """In a new interpreter, since s3fs leaves a thread behind. It reports a fork beside one."""
    options |= {
        "mirror": f"s3://{bucket}/run",
        "mirror_options": {
            "key": KEY,
            "secret": SECRET,
            "endpoint_url": f"http://127.0.0.1:{port}",
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"retries": {"max_attempts": 0}, "proxies": {}},
        },
    }
    environment = {
        k: v for k, v in os.environ.items() if "AWS" not in k and "PROXY" not in k.upper()
    }
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "HOME": str(outdir.parent)}
    script = f"""
import os, sys, threading, toys
os.register_at_fork(before=lambda: sys.stderr.write("threads!" * (threading.active_count() > 1)))
toys.train({str(outdir)!r}, processes=1, eval_interval=100, **{options})
"""
    tests = Path(__file__).parents[1]
    return subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=tests,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_a_run_moves_to_an_empty_folder_through_s3(tmp_path, s3):
    port, start_server = s3
    start_server()
    for name, steps in [("first", 300), ("second", 400)]:
        run = start_training(tmp_path / name, port, steps=steps, checkpoint_freq=100, resume=True)
        assert (run.communicate(timeout=200)[1], run.returncode) == ("", 0)
    first, second = ((tmp_path / name / "scores.txt").read_text() for name in ("first", "second"))
    assert second.startswith(first)
    assert score_steps(tmp_path / "second") == [100, 200, 300, 400]
    assert (tmp_path / "store/bucket/run/400_finish/manifest.json").exists()
    assert not any(SECRET in path.read_text() for path in tmp_path.rglob("*.json"))


def test_uploads_are_retried_until_the_store_is_back(tmp_path, s3):
    port, start_server = s3
    train(tmp_path / "run")
    run = start_training(tmp_path / "run", port, steps=10**9, checkpoint_freq=5000, resume=True)
    try:
        assert any("Cannot upload" in line for line in run.stderr)
        start_server()
        wait_until(lambda: list(tmp_path.glob("store/bucket/run/*_checkpoint/manifest.json")))
    finally:
        run.kill()
        run.communicate()


def test_a_mistyped_bucket_is_an_error_and_is_not_created(tmp_path, s3):
    port, start_server = s3
    start_server()
    run = start_training(tmp_path / "run", port, "bucet", resume=True)
    assert "there is no bucket 'bucet'" in run.communicate(timeout=200)[1]
    assert [path.name for path in (tmp_path / "store").iterdir()] == ["bucket"]


def test_a_dead_store_never_stops_a_run_that_has_a_save(tmp_path, caplog):
    (tmp_path / "file").touch()
    train(tmp_path / "run", steps=100)
    train(tmp_path / "run", mirror=f"file://{tmp_path}/file/run", checkpoint_freq=50, resume=True)
    assert (tmp_path / "run/200_finish").exists()
    assert "The mirror lacks" in caplog.text


def test_the_mirror_keeps_the_best_and_the_last_few(tmp_path):
    store = tmp_path / "store"
    options = {"mirror": f"file://{store}", "eval_interval": 50, "checkpoint_freq": 50}
    options |= {"keep_checkpoints": 2, "processes": 1}
    train(tmp_path / "a", global_step_hooks=[lambda *_: time.sleep(0.002)], **options)
    assert (len(list(store.glob("*_checkpoint"))), len(list(store.glob("*_best")))) == (2, 1)
    with pytest.raises(ValueError, match="mirror already holds a run"):
        train(tmp_path / "b", **options)

    (store / "200_finish/manifest.json").unlink()  # As if its upload had been cut short.
    train(tmp_path / "b", resume=True, **options)
    assert score_steps(tmp_path / "b") == [50, 100, 150, 200]
    assert (tmp_path / "b/best/model.pt").read_bytes() == (
        tmp_path / "a/best/model.pt"
    ).read_bytes()


def test_a_run_begun_during_an_outage_gives_way_to_the_mirrors(tmp_path):
    options = {"eval_interval": 50, "processes": 1, "resume": True}
    train(tmp_path / "a", steps=400, mirror=f"file://{tmp_path}/store", **options)
    train(tmp_path / "b", steps=100, **options)
    train(tmp_path / "b", steps=450, mirror=f"file://{tmp_path}/store", **options)
    first, second = ((tmp_path / name / "scores.txt").read_text() for name in "ab")
    assert second.startswith(first)


@pytest.fixture
def store(tmp_path):
    """A store in a folder. What is named in its set `down` fails: "ls" or "pipe_file"."""

    class Store(LocalFileSystem):
        protocol = "flaky"
        path, url, down = tmp_path / "store", f"flaky://{tmp_path}/store", set()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flaky://"))

        def ls(self, *args, **options):
            if "ls" in self.down:
                raise ConnectionError(f"no route, with {self.storage_options}")
            return super().ls(*args, **options)

        def pipe_file(self, *args, **options):
            if "pipe_file" in self.down:
                raise ConnectionError(f"refused, with {list(self.storage_options.values())}")
            return super().pipe_file(*args, **options)

    fsspec.register_implementation("flaky", Store, clobber=True)
    return Store


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.mark.parametrize("how", [{"resume": True}, {}, {"step_offset": 50}])
def test_a_store_that_cannot_be_listed_stops_a_run_with_no_save(tmp_path, store, how):
    train(tmp_path / "a", mirror=store.url)
    before = contents(store.path)
    store.down.add("ls")
    with pytest.raises(OSError, match="cannot be read: no route"):
        train(tmp_path / "b", mirror=store.url, **how)
    assert contents(store.path) == before


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_run_that_is_behind_the_store_overwrites_nothing(tmp_path, store, comes_back):
    class Mend(Callback):
        def on_run_start(self, run):
            store.down.discard("ls" * comes_back)

    options = {"eval_interval": 100, "checkpoint_freq": 100, "resume": True}
    train(tmp_path / "a", steps=400, mirror=store.url, **options)
    train(tmp_path / "b", steps=100, **options)
    before = contents(store.path)
    store.down.add("ls")
    train(tmp_path / "b", steps=400, mirror=store.url, callbacks=[Mend()], **options)
    assert contents(store.path) == before


def test_the_mirror_catches_up_with_a_finished_run(tmp_path, store):
    options = {"mirror": store.url, "eval_interval": 100, "resume": True}
    store.down.add("pipe_file")
    train(tmp_path / "a", **options)
    store.down.clear()
    train(tmp_path / "a", **options)
    assert contents(store.path / "200_finish") == contents(tmp_path / "a/200_finish")
    assert list(store.path.glob("*_best/manifest.json"))


@pytest.mark.parametrize("make", [make_dqn, make_acer])
def test_replay_and_progress_move_through_the_mirror(tmp_path, store, make, caplog):
    options = {"mirror": store.url, "processes": 1, "resume": True}
    train(tmp_path / "a", agent=make(), **options)
    agent = train(tmp_path / "b", agent=make(), steps=230, **options)
    assert "refill" not in caplog.text
    assert make is make_acer or len(agent.replay_buffer) == 230
    first, second = (read_table(tmp_path / name / "progress.csv") for name in "ab")
    assert [row["step"] for row in second[: len(first)]] == [row["step"] for row in first]
    assert contents(store.path / "replay") == contents(tmp_path / "b/replay")


def test_damaged_saves_are_replaced_from_the_other_side(tmp_path, store):
    options = {"mirror": store.url, "eval_interval": 100, "resume": True}
    train(tmp_path / "a", **options)
    whole = contents(tmp_path / "a")
    for name in ("best", "200_finish"):
        (tmp_path / "a" / name / "model.pt").write_bytes(b"")
    train(tmp_path / "a", **options)
    assert contents(tmp_path / "a") == whole


def test_a_stores_errors_show_no_credential(tmp_path, store, caplog):
    options = {"mirror": store.url, "mirror_options": {"secret": SECRET}, "resume": True}
    store.down.add("pipe_file")
    train(tmp_path / "a", **options)
    assert "refused" in caplog.text
    assert SECRET not in caplog.text


def test_a_mirror_without_a_whole_save_is_not_started_over(tmp_path, store):
    train(tmp_path / "a", mirror=store.url)
    (store.path / "200_finish/model.pt").write_bytes(b"")
    with pytest.raises(ValueError, match=r"No checkpoint .* is whole"):
        train(tmp_path / "b", mirror=store.url, resume=True)
