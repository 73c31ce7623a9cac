"""`asyncrl train` and `asyncrl resume`."""

import argparse
import datetime
import itertools
import math
import re
import shlex
from pathlib import Path

from asyncrl.callbacks import Callback, Evaluation, Run
from asyncrl.cli.evaluate import describe_mean
from asyncrl.cli.trained import named_parts
from asyncrl.config.options import KEYS, TABLES, checked_value
from asyncrl.config.toml_file import RUN_FILE, Config, merged
from asyncrl.experiments.evaluation import summarise
from asyncrl.experiments.store.remote import SECONDS_TO_ANSWER, Remote
from asyncrl.experiments.store.run_folder import holds_run
from asyncrl.learner.experiment import Experiment, Source
from asyncrl.learner.new_run import new_experiment, read_named_config
from asyncrl.learner.stored_settings import find_run, gathered, with_credentials
from asyncrl.learner.training import moved
from asyncrl.storage.folders import replace_files
from asyncrl.storage.saved_agent import find_saved_agent, read_manifest
from asyncrl.study.reporting.scoring import play_fresh_games, usual_games

_FRESH_EVALUATIONS = 5  # The last word on a run is worth so many evaluations' games.


def run_train(args: argparse.Namespace) -> None:
    given, env = _given(args), args.env or args.named_env
    saved, source = read_named_config(Path(args.config).expanduser()) if args.config else ({}, None)
    if env and env != saved.get("env"):
        saved.pop("env_path", None)
    for name in given.keys() & given["agent"].keys() - set(TABLES):
        raise ValueError(f"{name} is given by its flag and by --set; keep one of them.")
    flags = gathered(given)  # The agent's go on after a stored run's have been migrated.
    changes = flags.pop("agent") | ({"hook": args.hook} if args.hook else {})
    if args.algorithm:
        flags["algorithm"] = checked_value("algorithm", args.algorithm)
        saved.get("agent", {}).pop("agent_class", None)
        changes |= {"agent_class": args.algorithm} if ":" in args.algorithm else {}
    replaced = {k: given[k] for k in given.keys() & {"mode", "eval_steps", "eval_episodes"}}
    config = merged(moved(saved, replaced), flags)
    config |= {"env": env} if env else {}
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
    experiment = new_experiment(config, env, source, changes)
    _train(experiment, outdir, args)


def run_resume(args: argparse.Namespace) -> None:
    path, parts = Path(args.run).expanduser(), named_parts(args)
    if args.mirror and not (path / RUN_FILE).exists():  # As on a new machine.
        store = Remote(args.mirror, {})
        if content := store.ask(lambda: store.read_if_present(RUN_FILE), SECONDS_TO_ANSWER):
            replace_files(path, {RUN_FILE: content})
        elif not holds_run(path):
            raise ValueError(
                f"{store.name} has no {RUN_FILE}. Check its URL; or, if a script began the run, "
                "fetch it with that script's --resume and --mirror."
            )
    folder, saved = find_run(path)
    saved.pop("outdir", None)
    kept = {"env": args.env, "max_episode_len": args.max_episode_len, **parts}
    stored, is_adopted = saved | gathered(saved)["agent"], not (folder / RUN_FILE).exists()
    for name in {k for k, x in kept.items() if x is not None} - {"hook"}:
        is_open = is_adopted or name in saved.get("python_only", ())
        if kept[name] != stored.get(name) and not (is_open and name not in stored):
            raise ValueError(
                f"A run keeps its {name}; to change it, train a new one with --load RUN. If its "
                f"code has only moved, edit {folder / RUN_FILE}."
            )
    changes = {k: x for k, x in _given(args).items() if k not in (*TABLES, *parts, "env")}
    config = moved(with_credentials(saved, dict(args.env_args)), changes)
    experiment = Experiment(config, args.env, Source(folder), parts)
    experiment.go_on_with(folder)
    if args.steps and args.steps < experiment.steps:
        raise ValueError(
            f"--steps is {args.steps}, but the run is past that, at {experiment.steps}."
        )
    _train(experiment, folder, args)


class _Means(Callback):
    def __init__(self) -> None:
        self.means: list[float] = []

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        self.means.append(evaluation.mean)


def _train(experiment: Experiment, outdir: Path, args: argparse.Namespace) -> None:
    start, evaluations = experiment.steps, _Means()
    options = {name: vars(args)[name] for name in ("ray", "mirror") if vars(args)[name]}
    resume = _command("resume", outdir)
    experiment.train(outdir.absolute(), options, [evaluations], resume_command=resume)
    if evaluations.means and not any(map(math.isfinite, evaluations.means)):
        raise ValueError("No evaluation had a finite score; look for NaN in the env's rewards.")
    if experiment.steps == start and start >= experiment.config["steps"]:
        print(f"To train it further: {_command('resume', outdir, '--steps', 2 * start)}")
    elif evaluations.means:
        _report_best(experiment, outdir)
    commands = [("eval",), ("plot", "--out", "curve.png"), ("watch", "--video", "out.mp4")]
    print("Next:", *(_command(name, outdir, *more) for name, *more in commands), sep="\n  ")


def _report_best(experiment: Experiment, outdir: Path) -> None:
    """By new games, since the best of many noisy evaluations is partly luck."""
    experiment.agent.load(best := find_saved_agent(outdir))
    usual = experiment.config.get("eval_episodes", 1)
    count = max(usual, min(_FRESH_EVALUATIONS * usual, usual_games(experiment)))
    stats = summarise(play_fresh_games(experiment, count, experiment.config["seed"]))
    print(
        f"The best weights, of step {read_manifest(best)['step']:,}, have a mean score of "
        f"{describe_mean(stats)} over {count} new games."
    )


def _given(args: argparse.Namespace) -> Config:
    flags = {name: x for name, x in vars(args).items() if name in KEYS and x is not None}
    return flags | {name: dict(vars(args).get(name, ())) for name in TABLES}


def _new_folder(config: Config) -> Path:
    env = re.sub(r"[^\w.-]+", "-", config["env"])[-40:].strip("-.")
    name = f"{config['algorithm']}-{env}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    folders = (Path("runs", name + f"-{number}" * (number > 1)) for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def _command(name: str, folder: Path, *more: object) -> str:
    path = f"./{folder}" if str(folder).startswith("-") else folder
    return shlex.join(map(str, ["asyncrl", name, path, *more]))
