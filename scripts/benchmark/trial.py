"""Runs one contestant until the stopwatch ends it: trial.py NAME GAME WORKERS SECONDS OUTDIR."""

import importlib
import multiprocessing
import os
import random
import sys
from pathlib import Path
from typing import Any

from stopwatch import REPLAY_START, Stopwatch

EXAMPLES = {
    "compiled": ["train_a3c", "--preset", "paper"],
    "torch": ["train_a3c", "--preset", "paper", "--backend", "torch"],
    "tuned": ["train_a3c"],
    "fast": ["train_a3c", "--preset", "fast"],
    "lstm": ["train_a3c", "--preset", "paper", "--use-lstm"],
    "acer": ["train_acer", "--preset", "paper", "--replay-start-size", str(REPLAY_START)],
}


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


def run_example(variant: str, game: str, workers: int, watch: Stopwatch, outdir: str) -> None:
    """The example itself, with one more hook and no evaluation."""
    from asyncrl import experiments

    train = experiments.train_agent_async

    def train_and_count(*args: Any, **options: Any) -> None:
        options["global_step_hooks"].append(watch.hook)
        train(*args, **{**options, "eval_interval": None})

    experiments.train_agent_async = train_and_count
    script, *flags = EXAMPLES[variant]
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples/atari"))
    sys.argv[1:] = [str(workers), "--env", game, "--outdir", outdir, *flags]
    importlib.import_module(script).main()


def run_cartpole(library_name: str, workers: int, watch: Stopwatch, outdir: str) -> None:
    """The same A3C in either library: two towers of 64x64, and rollouts of 5 steps."""
    import gymnasium
    from torch import nn

    library = importlib.import_module(library_name)

    def tower(outputs: int, *head: nn.Module) -> nn.Module:
        hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        return nn.Sequential(*hidden, nn.Linear(64, outputs), *head)

    def make_env(index: int, test: bool) -> Any:
        env = gymnasium.make("CartPole-v1")
        return (
            importlib.import_module("peers").OldApi(env, index) if library_name == "pfrl" else env
        )

    model = library.nn.Branched(tower(2, library.policies.SoftmaxCategoricalHead()), tower(1))
    optimizer = library.optimizers.SharedRMSpropEpsInsideSqrt(model.parameters(), 7e-4, eps=0.1)
    library.experiments.train_agent_async(
        outdir,
        workers,
        make_env,
        agent=library.agents.A3C(model, optimizer, 5, 0.99, max_grad_norm=40),
        eval_interval=None,
        global_step_hooks=[watch.hook],
        random_seeds=list(range(workers)),
    )


def main() -> None:
    name, game, workers, seconds, outdir = sys.argv[1:]
    library, _, variant = name.partition("-")
    is_dqn = variant.startswith("dqn")
    watch = Stopwatch(float(seconds), 1 if library == "sb3" or is_dqn else int(workers))
    watch.start()
    if is_dqn:
        importlib.import_module("dqn_trials").run(name, game, int(workers), watch, outdir)
    if library == "pfrl":
        os.environ["OMP_NUM_THREADS"] = "1"  # As its own examples do.
    job = int(workers), watch, outdir
    if game.islower():
        importlib.import_module("small_networks").run(library, variant, game, watch, outdir)
    elif library == "emulator":
        run_emulator(game, int(workers), watch)
    elif game == "CartPole":
        run_cartpole(library, *job)
    elif library == "asyncrl":
        run_example(variant, game, *job)
    elif library == "pfrl":
        importlib.import_module("peers").run_pfrl(variant, game, *job)
    else:
        importlib.import_module("peers").run_a2c(game, *job)


if __name__ == "__main__":
    main()
