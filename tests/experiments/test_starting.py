"""Unusual settings train; bad ones are refused before anything is written."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from jupyter_client.manager import start_new_kernel
from processes import exit_code, job, wait_until
from tiers import slow
from toys import Cue, Journal, make_agent, mlp, score_steps, train

import asyncrl
from asyncrl.agents import A3C
from asyncrl.experiments import eval_performance
from asyncrl.utils.cores import cgroup_quotas

TESTS = Path(__file__).parents[1]


class OldReset(Cue):
    def reset(self):
        return super().reset()[0]


def with_step_hook():
    agent = make_agent()
    agent.optimizer.register_step_post_hook(print)
    return agent


def with_unsavable_setting():
    agent = make_agent()
    agent.optimizer.param_groups[0]["note"] = object()
    return agent


def with_plain_adam():
    model = mlp()
    return A3C(model, torch.optim.Adam(model.parameters()), 5, 0.9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processes": 0}, "processes is 0; use a whole number from 1 to 512"),
        ({"processes": 100_000}, "processes is 100000"),
        ({"steps": -5}, "steps is -5"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"step_offset": 300}, "step_offset is 300"),
        ({"eval_interval": 0}, "eval_interval is 0"),
        ({"eval_interval": 9, "eval_n_steps": 9}, "set exactly one to None"),
        ({"successful_score": 1}, "set eval_interval"),
        ({"random_seeds": [1]}, "one for each of the 2"),
        ({"start_method": "thread"}, "start_method is 'thread'"),
        ({"mirror": "nowhere://x"}, "mirror cannot be used"),
        ({"agent": None}, "agent is None"),
        ({"global_step_hooks": [3]}, "hook 3 cannot be called"),
        ({"agent": with_plain_adam()}, "Use SharedRMSprop or SharedAdam"),
        ({"agent": make_agent(mlp(inputs=3))}, "does not take this env's observations"),
        ({"agent": make_agent(mlp(n_actions=3))}, r"among 3 actions.*Discrete\(2\)"),
        ({"agent": make_agent(torch.nn.Linear(2, 2))}, "distribution and one value"),
        ({"agent": with_step_hook(), "start_method": "spawn"}, "drops the hooks"),
        ({"agent": with_unsavable_setting()}, "Cannot save optimizer.param_groups.note"),
        ({"make_env": lambda *_: OldReset()}, "GymV21CompatibilityV0"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(tmp_path, options, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        train(tmp_path / "run", **options)
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "run").exists()
    assert not multiprocessing.active_children()


def test_four_values_from_step_name_the_adapter(tmp_path):
    class OldStep(Cue):
        def step(self, action):
            return super().step(action)[:4]

    with pytest.raises(asyncrl.WorkerError, match="GymV21CompatibilityV0"):
        train(tmp_path, make_env=lambda *_: OldStep())


def test_an_outdir_inside_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is no folder"):
        train(tmp_path / "file/run")


def test_a_folder_that_holds_a_run_is_left_alone(tmp_path):
    train(tmp_path, eval_interval=100, steps=2e2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.name != ".lock"}
    with pytest.raises(ValueError, match="resume=True"):
        train(tmp_path)
    assert {path: path.read_bytes() for path in before} == before
    train(tmp_path, eval_interval=100, step_offset=200, steps=300)
    assert score_steps(tmp_path) == [100, 200, 300]


@pytest.mark.parametrize("method", ["spawn", slow("forkserver")])
def test_closures_reach_workers_that_are_not_forked(tmp_path, method):
    script = f"""
import sys, toys
from asyncrl.experiments import eval_performance
rate = 0.02
def hook(env, agent, step):
    agent.optimizer.param_groups[0]["lr"] = rate
agent = toys.make_agent(gamma=0, phi=lambda obs: obs * 2)
toys.train(sys.argv[1], agent=agent, make_env=lambda *_: toys.Cue(), steps=2000,
           eval_interval=1000, global_step_hooks=[hook], start_method={method!r})
assert eval_performance(toys.Cue(), agent, None, 10)["mean"] > 9
assert agent.optimizer.param_groups[0]["lr"] == rate
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=TESTS, check=True, timeout=300)
    assert score_steps(tmp_path) == [1000, 2000]


def test_training_after_multithreaded_work_and_a_backward_pass(tmp_path, backend):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    matrix = torch.randn(600, 600, requires_grad=True)
    (matrix @ matrix).sum().backward()
    agent = make_agent(mlp(width=20_000), lr=1e-5, backend=backend)
    agent.model(torch.ones(1, 2))[1].backward()
    train(tmp_path, agent=agent, steps=50, stall_timeout=30)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(threads)


def test_an_env_may_start_and_end_processes_of_its_own(tmp_path):
    journal = Journal(tmp_path / "journal")

    def make_env(index, test):
        helper = multiprocessing.get_context("fork").Process(target=threading.Event().wait)
        helper.start()
        env = Cue()
        env.close = lambda: (helper.terminate(), helper.join(), journal.add(helper.exitcode))
        return env

    train(tmp_path, make_env=make_env)
    assert journal.read() == [["-15"], ["-15"]]


def test_training_from_a_thread(tmp_path):
    agent = make_agent(gamma=0)
    thread = threading.Thread(target=train, args=[tmp_path], kwargs={"agent": agent, "steps": 2000})
    thread.start()
    thread.join()
    assert eval_performance(Cue(), agent, None, 10)["mean"] > 9


def test_sixty_four_workers_all_take_steps(tmp_path):
    journal, stop = Journal(tmp_path / "journal"), multiprocessing.Event()

    def report(env):
        if env.total_steps == 10:
            journal.add(os.getpid())
            if len(journal.read()) == 64:
                stop.set()

    train(tmp_path, processes=64, make_env=lambda *_: Cue(report), steps=10**7, stop_event=stop)
    assert len({pid for (pid,) in journal.read()}) == 64


def test_a_notebook_can_train_be_interrupted_and_train_again(tmp_path):
    setup = f"""
import multiprocessing, toys, torch
class MyEnv(toys.Cue): pass
class MyLayer(torch.nn.Linear): pass
agent = toys.make_agent(torch.nn.Sequential(MyLayer(2, 4), toys.heads(4, 2)))
def run(name, steps):
    toys.train({str(tmp_path)!r} + name, agent=agent, make_env=lambda *_: MyEnv(), steps=steps)
"""
    options = {"cwd": str(TESTS), "env": {**os.environ, "IPYTHONDIR": str(tmp_path)}}
    kernel, client = start_new_kernel(**options)

    def reply_to(request):
        # A kernel that starts slowly is asked for its details several times, and answers each.
        while (message := client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != request:
            assert message["msg_type"] == "kernel_info_reply"
        return message["content"]

    try:
        first = client.execute(setup + "run('/first', 10**9)")
        wait_until((tmp_path / "first/scores.txt").exists, 200)
        kernel.interrupt_kernel()
        assert reply_to(first)["ename"] == "KeyboardInterrupt"
        again = "run('/second', 200); assert not multiprocessing.active_children()"
        while (reply := reply_to(client.execute(again)))["status"] == "aborted":
            pass  # The kernel drops what is queued right behind an error.
        assert reply["status"] == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert list(tmp_path.glob("first/*_except"))
    assert (tmp_path / "second/200_finish").exists()


@pytest.mark.parametrize("backend", ["torch", pytest.param("compiled", marks=pytest.mark.slow)])
def test_an_install_with_no_writable_cache_compiles_afresh(tmp_path, backend):
    # A file where a folder should be stops even root from writing there.
    package, blocked = tmp_path / "asyncrl", tmp_path / "file"
    shutil.copytree(Path(asyncrl.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    blocked.touch()
    (package / "kernels/__pycache__").touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    script = f"""
import asyncrl, toys
toys.train("run", agent=toys.make_agent(backend={backend!r}))
assert asyncrl.kernels.optimizer.step_matrix.signatures
print(asyncrl.__file__)
"""
    environment = {**os.environ, **homes, "PYTHONPATH": str(TESTS)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert str(package) in output.decode()
    assert (tmp_path / "run/200_finish").exists()
    assert not list(tmp_path.rglob("*.nbi"))


def test_the_default_worker_count_follows_affinity(tmp_path):
    journal = Journal(tmp_path / "journal")

    def run():
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        train(tmp_path, processes=None, make_env=lambda index, test: (journal.add(index), Cue())[1])

    with job(run) as process:
        assert exit_code(process) == 0
    assert journal.read() == [["0"]]


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300\n"}, [3]),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, []),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quotas):
    files = {"own": membership, "cpu,cpuacct/cpu.cfs_period_us": "100\n", **files}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_quotas(tmp_path / "own", tmp_path)) == quotas


def test_torchs_compiler_is_imported_only_for_torchs_own_step(tmp_path):
    script = """
import sys, asyncrl, toys
for algorithm in ["a3c", "dqn"]:
    asyncrl.Learner(algorithm, toys.Cue, outdir=f"{sys.argv[1]}/{algorithm}").learn(20)
    asyncrl.Learner.load(f"{sys.argv[1]}/{algorithm}", toys.Cue).learn(20)
assert "torch._dynamo" not in sys.modules
agent = toys.make_agent()
agent.optimizer.param_groups[0]["maximize"] = True
toys.train(f"{sys.argv[1]}/unfused", agent=agent)
assert "torch._dynamo" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=TESTS, check=True)


def test_importing_has_no_side_effects():
    script = """
import logging, sys, threading, asyncrl
assert "torch" not in sys.modules
asyncrl.experiments, asyncrl.wrappers
assert not {"tensorboard", "fsspec", "pygame", "imageio_ffmpeg"} & set(sys.modules)
assert threading.active_count() == 1 and not logging.getLogger().handlers
assert not asyncrl.kernels.network.forward.signatures
"""
    subprocess.run([sys.executable, "-c", script], check=True)
