"""What one action costs a service, by `predict` and by an exported file.

Each way runs in a process of its own. Other load only ever adds time, so the least is reported.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

POLICIES = {
    "a3c, CartPole": ("a3c", "CartPole-v1", {}),
    "The same, drawing": ("a3c", "CartPole-v1", {"act_deterministically": False}),
    "The same, with an LSTM": ("a3c", "CartPole-v1", {"recurrent": True}),
    "The same, on torch": ("a3c", "CartPole-v1", {"backend": "torch"}),
    "a3c, Pendulum": ("a3c", "Pendulum-v1", {}),
    "dqn, CartPole": ("dqn", "CartPole-v1", {}),
    "The same, dueling": ("dqn", "CartPole-v1", {"dueling": True}),
    "a3c, Pong": ("a3c", "Pong", {}),
}
SUFFIXES = (".safetensors", ".onnx", ".pt2")
SECONDS, CALLS = 2, 50


def load(path: Path, obs: Any, state: dict[str, Any]) -> Callable[[], Any]:
    """Imports only what this kind of file needs."""
    if path.suffix == ".safetensors":
        from asyncrl import Learner

        learner = Learner.load(path)
        return lambda: learner.predict(obs)
    if path.suffix == ".pt2":
        import torch

        torch.set_num_threads(1)
        module = torch.export.load(path).module()
        tensors = {name: torch.from_numpy(x) for name, x in state.items()}
        return lambda: module(torch.from_numpy(obs[None]), **tensors)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"obs": obs[None], **state})


def measure(path: Path) -> None:
    inputs = dict(np.load(path.with_suffix(".npz")))
    act, times = load(path, inputs.pop("obs"), inputs), []
    act()
    end = time.process_time() + SECONDS
    while time.process_time() < end:
        times.append(timeit.timeit(act, timer=time.process_time, number=CALLS) / CALLS)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(f"{min(times) * 1e6:.0f} µs, {int(status['VmRSS'].split()[0]) / 1000:.0f} MB")


def main() -> None:
    from asyncrl import Learner

    print("| One observation | `predict` | `.onnx` | `.pt2` |\n|-|-|-|-|")
    for label, (algorithm, env, settings) in POLICIES.items():
        with tempfile.TemporaryDirectory() as folder:
            learner = Learner(algorithm, env, **settings)
            paths = [Path(folder, f"policy{suffix}") for suffix in SUFFIXES]
            learner.save(paths[0])
            learner.export(paths[1])
            (obs,), state = learner.export(paths[2]).example_inputs
            inputs = {name: x[:1] for name, x in state.items()} | {"obs": obs[0]}
            np.savez(Path(folder, "policy.npz"), **inputs)
            cells = [
                subprocess.check_output([sys.executable, __file__, x], text=True) for x in paths
            ]
        print(f"| {label} | {' | '.join(map(str.strip, cells))} |", flush=True)
    print()


if __name__ == "__main__":
    measure(Path(sys.argv[1])) if sys.argv[1:] else main()
