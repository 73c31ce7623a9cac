"""The share of a study of short runs that goes into starting them.

One core takes the runs in turn. All CPU time outside their training and scoring counts as the
start: Python's, the imports, the checks, each fork and save, and the final table.
"""

import csv
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

STUDY = "study a3c CartPole-v1,Acrobot-v1 --seeds 3 --steps 2e4 --vary lr=1e-3,3e-4 --cores 1"
STUDY += " --eval-episodes 2"


def cpu_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def run_study(outdir: Path) -> None:
    """The command, with a stopwatch around the work of each run."""
    from asyncrl.cli.main import main
    from asyncrl.experiments.workers.worker import Worker
    from asyncrl.study import one_run

    def timed(function: Any) -> Any:
        def call(*args: Any, **keywords: Any) -> Any:
            began = time.process_time()
            result = function(*args, **keywords)
            with (outdir / "work.csv").open("a") as file:
                print(time.process_time() - began, file=file)
            return result

        return call

    Worker._train, one_run.score_run = timed(Worker._train), timed(one_run.score_run)
    main([*STUDY.split(), "--outdir", str(outdir)])


def main() -> None:
    with tempfile.TemporaryDirectory() as outdir:
        began = cpu_seconds()
        subprocess.run([sys.executable, __file__, outdir], check=True, capture_output=True)
        whole, runs = cpu_seconds() - began, len(list(Path(outdir).glob("*/*/*/final.json")))
        with Path(outdir, "work.csv").open() as file:
            work = sum(float(seconds) for (seconds,) in csv.reader(file))
    print("| Runs | CPU seconds | Of work, a run | Share for starting |\n|-|-|-|-|")
    print(f"| {runs} | {whole:.1f} | {work / runs:.1f} | {1 - work / whole:.0%} |\n")


if __name__ == "__main__":
    run_study(Path(sys.argv[1])) if sys.argv[1:] else main()
