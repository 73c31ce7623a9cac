"""Speed and memory, as medians of alternating rounds. Run it on an idle machine."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
PEER_PYTHON = HERE.parents[1] / ".venv-peers/bin/python"
GAMES = ("Pong", "Breakout", "Seaquest", "Qbert", "SpaceInvaders", "BeamRider")
CORES = len(os.sched_getaffinity(0))


class Trial(NamedTuple):
    name: str
    game: str
    workers: int


def run_trial(trial: Trial, seconds: float) -> dict[str, float]:
    python = PEER_PYTHON if trial.name.startswith(("pfrl", "sb3")) else sys.executable
    with tempfile.TemporaryDirectory() as outdir:
        command = [python, HERE / "trial.py", *map(str, trial), str(seconds), outdir]
        started = time.time()
        child = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            lines = child.communicate(timeout=seconds + 120)[0].decode().splitlines()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    reports = [json.loads(line) for line in lines if line.startswith('{"rate"')]
    if not reports or not reports[0]["all_stepped"]:
        sys.exit("\n".join([*lines, f"error: not every worker of {trial} took steps"]))
    return {**reports[0], "start_up": reports[0]["first_step_at"] - started}


class Results:
    """Runs every trial once a round, so that drift in the machine reaches them all."""

    def __init__(self, trials: list[Trial], args: argparse.Namespace) -> None:
        self._rounds: dict[Trial, list[dict[str, float]]] = {trial: [] for trial in trials}
        for number in range(args.rounds):
            for trial in trials[:: -1 if number % 2 else 1]:
                self._rounds[trial].append(run_trial(trial, args.seconds))
                print(".", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)

    def median(self, trial: Trial, field: str = "rate") -> float:
        return statistics.median(result[field] for result in self._rounds[trial])

    def rate(self, trial: Trial, field: str = "rate") -> str:
        rates = [result[field] for result in self._rounds[trial]]
        return f"{self.median(trial, field):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"

    def ratio(self, trial: Trial, other: Trial, field: str = "rate") -> float:
        return self.median(trial, field) / self.median(other, field)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["-"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def compare_with_peers(args: argparse.Namespace) -> None:
    names = ["emulator", "asyncrl-compiled", "pfrl", "asyncrl-torch", "sb3-a2c"]
    trials = [Trial(name, "Breakout", workers) for workers in (2, 16) for name in names]
    results = Results(trials, args)
    rows = [
        [
            x.name,
            str(x.workers),
            results.rate(x),
            f"{results.ratio(x, x._replace(name='pfrl')):.2f}",
        ]
        for x in trials
    ]
    print_table(["Breakout, the paper's settings", "Workers", "Steps/s", "Times PFRL"], rows)
    rows = []
    for name in names[1:]:
        few, many = (Trial(name, "Breakout", workers) for workers in (2, 16))
        added = (results.median(many, "pss_mb") - results.median(few, "pss_mb")) / 14
        rows.append(
            [name, f"{added:.0f}", *(f"{results.median(x, 'start_up'):.1f}" for x in (few, many))]
        )
    print_table(
        ["Trainer", "MB (PSS) per added worker", "First step, 2 workers (s)", "16 workers"], rows
    )


def compare_family(args: argparse.Namespace) -> None:
    jobs = [("ACER, 4 replays", "acer", "Breakout"), ("A3C-LSTM", "lstm", "Breakout")]
    pairs = {
        f"{label}, {game}": (Trial(f"asyncrl-{name}", game, 2), Trial(f"pfrl-{name}", game, 2))
        for label, name, game in [*jobs, ("A3C", "mlp", "CartPole")]
    }
    results = Results([trial for pair in pairs.values() for trial in pair], args)
    rows = [
        [label, results.rate(a), results.rate(b), f"{results.ratio(a, b):.1f}"]
        for label, (a, b) in pairs.items()
    ]
    print_table(["2 workers", "asyncrl, steps/s", "PFRL", "Times PFRL"], rows)
    run_script("replay")


def compare_batches(args: argparse.Namespace) -> None:
    trials = {
        "Stable-Baselines3 A2C, 16 envs": (peer := Trial("sb3", "batch", 1)),
        "asyncrl, 16 envs, torch": Trial("asyncrl-torch", "batch", 1),
        "asyncrl, 16 envs, compiled": Trial("asyncrl-compiled", "batch", 1),
        "asyncrl, a vector env of 256, compiled": Trial("asyncrl-compiled", "vector", 1),
    }
    results = Results(list(trials.values()), args)
    rows = [
        [label, results.rate(x, "cpu_rate"), f"{results.ratio(x, peer, 'cpu_rate'):.1f}"]
        for label, x in trials.items()
    ]
    print_table(["CartPole", "Steps per CPU second", "Times SB3"], rows)


def compare_networks(args: argparse.Namespace) -> None:
    jobs = {
        "An MLP with LayerNorm": "layernorm",
        "A residual MLP, as a class": "residual",
        "A GRU": "gru",
        "The default for MultiDiscrete": "multidiscrete",
        "An own loss": "loss",
        "IMPALA's residual network, on Pong": "impala",
    }
    pairs = {
        label: [Trial(f"asyncrl-{backend}", job, 1) for backend in ("compiled", "torch")]
        for label, job in jobs.items()
    }
    results = Results([trial for pair in pairs.values() for trial in pair], args)
    rows = [
        [k, *(results.rate(x, "cpu_rate") for x in pair), f"{results.ratio(*pair, 'cpu_rate'):.1f}"]
        for k, pair in pairs.items()
    ]
    print_table(["One env", "Compiled, steps per CPU second", "Torch", "Times torch"], rows)


def compare_dqn(args: argparse.Namespace) -> None:
    contestants = {
        "asyncrl, 1 actor and a learner": ("asyncrl-dqn-async", 1),
        "asyncrl, in-process": ("asyncrl-dqn", 1),
        "asyncrl, in-process on torch": ("asyncrl-dqn-torch", 1),
        "PFRL, 1 thread": ("pfrl-dqn", 1),
        "PFRL, 2 threads": ("pfrl-dqn", 2),
        "Stable-Baselines3, 1 thread": ("sb3-dqn", 1),
        "Stable-Baselines3, 2 threads": ("sb3-dqn", 2),
    }
    for game in ("CartPole", "Breakout"):
        trials = {label: Trial(name, game, cores) for label, (name, cores) in contestants.items()}
        results = Results(list(trials.values()), args)
        best = max((x for x in trials.values() if x.name == "pfrl-dqn"), key=results.median)
        rows = [[k, results.rate(x), f"{results.ratio(x, best):.2f}"] for k, x in trials.items()]
        print_table([f"DQN, {game}", "Steps/s", "Times PFRL's best"], rows)
    run_script("transitions")


def compare_preset_with_emulator(args: argparse.Namespace) -> None:
    pairs = [[Trial(name, game, CORES) for name in ("asyncrl-tuned", "emulator")] for game in GAMES]
    results = Results([trial for pair in pairs for trial in pair], args)
    rows = [
        [a.game, results.rate(a), results.rate(b), f"{results.ratio(a, b):.0%}"] for a, b in pairs
    ]
    mean = statistics.fmean(results.ratio(*pair) for pair in pairs)
    header = [f"{CORES} workers", "The default recipe, steps/s", "Bare emulator", "Share"]
    print_table(header, [*rows, ["Mean", "", "", f"{mean:.0%}"]])


def measure_scaling(args: argparse.Namespace) -> None:
    counts = sorted({*(2**power for power in range(CORES.bit_length())), CORES})
    names = ("emulator", "asyncrl-compiled", "asyncrl-fast")
    trials = [Trial(name, "Breakout", workers) for name in names for workers in counts]
    results = Results(trials, args)
    rows = [
        [x.name, str(x.workers), results.rate(x), f"{results.ratio(x, x._replace(workers=1)):.2f}"]
        for x in trials
    ]
    print_table(["Breakout", "Workers", "Steps/s", "Times one worker"], rows)


def run_script(name: str, *arguments: float) -> None:
    subprocess.run([sys.executable, HERE / f"{name}.py", *map(str, arguments)], check=True)


MODES = {
    "peers": compare_with_peers,
    "family": compare_family,
    "preset": compare_preset_with_emulator,
    "batches": compare_batches,
    "networks": compare_networks,
    "parts": lambda _: run_script("parts"),
    "dqn": compare_dqn,
    "cluster": lambda args: run_script("cluster", args.rounds, args.seconds),
    "scaling": measure_scaling,
    "guards": lambda _: run_script("guards"),
    "leaks": lambda _: run_script("leaks"),
    "serving": lambda _: run_script("serving"),
    "study": lambda _: run_script("study_start"),
    "pong": lambda _: run_script("pong_race"),
    "ppo-speed": lambda args: run_script("ppo_speed", args.rounds),
    "ppo-score": lambda args: run_script("ppo_score", args.rounds),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("modes", nargs="*", help=f"of {', '.join(MODES)} (default: the first 3)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="measured time per trial")
    args = parser.parse_args()
    if unknown := set(args.modes) - set(MODES):
        parser.error(f"there is no mode {unknown.pop()!r}; choose from {', '.join(MODES)}")
    if args.rounds < 1 or not args.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    for mode in args.modes or list(MODES)[:3]:
        MODES[mode](args)


if __name__ == "__main__":
    main()
