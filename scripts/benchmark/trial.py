"""Runs one contestant until the stopwatch ends it: trial.py NAME GAME WORKERS SECONDS OUTDIR."""

import multiprocessing
import os
import random
import sys
from pathlib import Path
from typing import Any

from stopwatch import Stopwatch


def run_emulator(game: str, workers: int, watch: Stopwatch) -> None:
    """Random actions, 4 frames a step, and no screens."""
    from ale_py import ALEInterface, LoggerMode, roms

    def play(index: int) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        ale = ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0)
        rom = next(rom for rom in roms.get_all_rom_ids() if rom.replace("_", "") == game.lower())
        ale.loadROM(roms.get_rom_path(rom))
        actions = [action.value for action in ale.getMinimalActionSet()]
        while True:
            action = random.choice(actions)
            for _ in range(4):
                ale.act(action)
            if ale.game_over():
                ale.reset_game()
            watch.note(index)

    for index in range(1, workers):
        multiprocessing.get_context("fork").Process(target=play, args=[index]).start()
    play(0)


def run_asyncrl(variant: str, game: str, workers: int, watch: Stopwatch, outdir: str) -> None:
    """The example itself, with one more hook and no evaluation."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples/atari"))
    import train_a3c

    from asyncrl import experiments

    train = experiments.train_agent_async

    def train_and_count(*args: Any, **options: Any) -> None:
        options["global_step_hooks"].append(lambda _, agent, __: watch.note(agent.process_idx))
        train(*args, **{**options, "eval_interval": None})

    experiments.train_agent_async = train_and_count
    flags = {"compiled": [], "torch": ["--backend", "torch"], "fast": ["--preset", "fast"]}
    sys.argv[1:] = [str(workers), "--env", game, "--outdir", outdir, *flags[variant]]
    train_a3c.main()


def main() -> None:
    name, game, workers, seconds, outdir = sys.argv[1:]
    watch = Stopwatch(float(seconds), 1 if name == "sb3-a2c" else int(workers))
    watch.start()
    if name == "emulator":
        run_emulator(game, int(workers), watch)
    elif name.startswith("asyncrl-"):
        run_asyncrl(name.removeprefix("asyncrl-"), game, int(workers), watch, outdir)
    else:
        if name == "pfrl":
            os.environ["OMP_NUM_THREADS"] = "1"  # As its own examples do.
        import peers

        {"pfrl": peers.run_pfrl, "sb3-a2c": peers.run_a2c}[name](game, int(workers), watch, outdir)


if __name__ == "__main__":
    main()
