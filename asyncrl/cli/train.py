"""`asyncrl train` and `asyncrl resume`."""

import argparse
import datetime
import itertools
import math
import re
import shlex
import statistics
from pathlib import Path

from asyncrl.callbacks import History
from asyncrl.config.options import CHECKS, TABLES
from asyncrl.config.toml_file import RUN_FILE, Config, merged, read_config
from asyncrl.experiments.store.run_folder import holds_run
from asyncrl.learner.learner import Learner
from asyncrl.learner.policy_file import read_policy
from asyncrl.learner.stored_settings import find_run
from asyncrl.learner.training import moved

_RECENT_GAMES = 20


def run_train(args: argparse.Namespace) -> None:
    saved = read_config(Path(args.config).expanduser()) if args.config else {}
    if args.env and args.env != saved.get("env"):
        saved.pop("env_path", None)
    config = merged(saved, _given(args))
    _require_no_objects(config, args.config)
    for name, example in [("algorithm", "a3c"), ("env", "CartPole-v1")]:
        if name not in config:
            raise ValueError(
                f"There is no {name} to train, such as {example}; run asyncrl train ALGO ENV."
            )
    outdir = Path(config.pop("outdir", None) or _new_folder(config)).expanduser()
    if holds_run(outdir):
        raise ValueError(
            f"{outdir} already holds a run. Choose another --outdir, or go on with it: "
            f"{_command('resume', outdir)}"
        )
    if "load" in config:
        config["load"] = str(Path(config["load"]).expanduser().absolute())
    learner = Learner._from_config(config, outdir)
    if "load" in config:
        source = Path(config["load"])
        weights = (
            Learner.load(source).agent.model.state_dict()
            if source.is_dir()
            else read_policy(source).weights
        )
        learner._take_weights(weights, source)
    _train(learner, outdir)


def run_resume(args: argparse.Namespace) -> None:
    folder, saved = find_run(Path(args.run).expanduser())
    _require_no_objects(saved, folder / RUN_FILE)
    saved.pop("outdir", None)
    changes = {name: value for name, value in _given(args).items() if name not in TABLES}
    learner = Learner._from_config(moved(saved, changes), folder)
    learner._go_on_with(folder)
    if args.steps and args.steps < learner.steps:
        raise ValueError(f"--steps is {args.steps}, but the run is past that, at {learner.steps}.")
    _train(learner, folder)


def _train(learner: Learner, outdir: Path) -> None:
    start = learner.steps
    history = learner._train({}, (), resume_command=_command("resume", outdir))
    if learner.steps == start and start >= learner._config["steps"]:
        print(f"To train it further: {_command('resume', outdir, '--steps', 2 * start)}")
    elif best := [x for x in history.evaluations if x.is_best]:
        print(f"The best mean score was {best[-1].mean:.5g}, at step {best[-1].step:,}.")
    _check_scores(learner, history, outdir)
    commands = [("eval",), ("plot", "--out", "curve.png"), ("watch", "--video", "out.mp4")]
    print("Next:", *(_command(name, outdir, *more) for name, *more in commands), sep="\n  ")


def _check_scores(learner: Learner, history: History, outdir: Path) -> None:
    if not history.evaluations:
        return
    if not any(math.isfinite(x.mean) for x in history.evaluations):
        raise ValueError("No evaluation had a finite score; look for NaN in the env's rewards.")
    recent = [x.score for x in history.episodes[-_RECENT_GAMES:]]
    is_greedy = getattr(learner.agent, "act_deterministically", False)
    best_game = history.evaluations[-1].stats["max"]
    # The likeliest action can walk into a wall for ever, where a drawn one gets out.
    if is_greedy and len(recent) == _RECENT_GAMES and statistics.mean(recent) > best_game:
        print(
            "It scores more in training than in evaluation, which takes the likeliest action. "
            f"Try: {_command('eval', outdir, '--last', '--sample')}"
        )


def _given(args: argparse.Namespace) -> Config:
    flags = {name: x for name, x in vars(args).items() if name in CHECKS and x is not None}
    return flags | {name: dict(vars(args).get(name, ())) for name in TABLES}


def _require_no_objects(config: Config, source: object) -> None:
    if names := config.get("python_only"):
        raise ValueError(
            f"{source} lacks the run's {', '.join(names)}, which only Python can give. "
            "Use Learner.load(folder, env).learn(steps) there."
        )


def _new_folder(config: Config) -> Path:
    env = re.sub(r"[^\w.-]+", "-", config["env"])[-40:].strip("-.")
    name = f"{config['algorithm']}-{env}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    folders = (Path("runs", name + f"-{number}" * (number > 1)) for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def _command(name: str, folder: Path, *more: object) -> str:
    path = f"./{folder}" if str(folder).startswith("-") else folder
    return shlex.join(map(str, ["asyncrl", name, path, *more]))
