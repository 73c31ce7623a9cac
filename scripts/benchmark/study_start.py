"""The share of a study of short runs that goes into starting them.

The start is all the CPU time of the same study with next to no steps: Python's own start, the
imports, the checks, each run's forks and saves, and the final table.
"""

import resource
import subprocess
import sys
import tempfile

STUDY = "study a3c CartPole-v1 --seeds 6 --vary lr=1e-3,3e-4 --eval-episodes 2"
EMPTY = "--steps 16 --eval-interval 16 --max-episode-len 1"


def cpu_seconds(flags: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as outdir:
        words = [*STUDY.split(), *flags.split(), "--outdir", outdir]
        subprocess.run([sys.executable, "-m", "asyncrl", *words], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    start = min(cpu_seconds(EMPTY) for _ in range(2))  # The first may compile the kernels.
    whole = cpu_seconds("--steps 5e4")
    print("| 12 runs | CPU seconds | Of starting | Share |\n|-|-|-|-|")
    print(f"| 50,000 steps of CartPole | {whole:.1f} | {start:.1f} | {start / whole:.0%} |\n")


if __name__ == "__main__":
    main()
