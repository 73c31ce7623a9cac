"""The command line of train_a3c.py. Every value is checked here, before any folder is made."""

import argparse
import contextlib
import importlib.util
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import fsspec

from asyncrl.experiments import saved_metadata
from asyncrl.presets import FastA3C
from asyncrl.utils import available_cores
from asyncrl.wrappers.atari_wrappers import game_name

PRETRAINED = Path(__file__).parent / "pretrained"
# Each of these flags has a default for the paper's recipe, and one for --preset fast.
DEFAULTS = {
    "steps": (80_000_000, 5_000_000),
    "t_max": (5, FastA3C.t_max),
    "beta": (0.01, FastA3C.beta),
    "lr": (7e-4, FastA3C.lr),
    "envs_per_worker": (1, FastA3C.envs_per_worker),
    "eval_n_steps": (125_000, 10_000),
}
NOT_RESUMED = {"resume", "load_pretrained", "demo", "render", "workers"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def number(lowest: float, highest: float = 1e18, *, whole: bool = True) -> Callable[[str], float]:
    """Reads 1000000, 1_000_000 and 1e6 alike."""

    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if lowest <= value <= highest and (value.is_integer() or not whole):
            return int(value) if whole else value
        bounded = highest < 1e18 or value > highest
        span = f"from {lowest} to {highest:.0f}" if bounded else f"of {lowest} or more"
        raise argparse.ArgumentTypeError(f"got {text!r}; use a {'whole ' * whole}number {span}")

    return read


def worker_count(text: str) -> float:
    return available_cores() if text == "auto" else number(1, 512)(text)


def make_parser(description: str) -> Parser:
    parser = Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)

    def add(flag: str, kind: Any, default: Any, text: str, **more: Any) -> None:
        if both := DEFAULTS.get(flag[2:].replace("-", "_")):
            text += f" (default: {both[0]}; fast: {both[1]})"
        elif default:
            text += f" (default: {default})"
        parser.add_argument(flag, type=kind, default=default, help=text, **more)

    def switch(flag: str, text: str) -> None:
        parser.add_argument(flag, action="store_true", help=text)

    real = number(0, whole=False)
    add("workers", worker_count, None, "the same as --processes", nargs="?")
    add("--processes", worker_count, 16, "how many workers, or auto for one a core")
    add("--env", str, "BreakoutNoFrameskip-v4", "such as Pong, space_invaders or ALE/Pong-v5")
    add("--preset", str, None, "fast: the tuned recipe, not the paper's", choices=["fast"])
    add("--steps", number(1), None, "steps to train for, of 4 frames each")
    add("--seed", number(0, 2**31 - 1), 0, "the seed of the whole run (default: 0)")
    add("--outdir", str, "results", "each run gets a new folder in here")
    add("--t-max", number(1), None, "the most steps between updates")
    add("--beta", real, None, "the weight of the entropy bonus")
    add("--lr", real, None, "the first learning rate, which falls to 0")
    add("--envs-per-worker", number(1, 256), None, "games that each worker plays in turn")
    add("--backend", str, "auto", "what runs the network", choices=["auto", "torch", "compiled"])
    add("--max-frames", number(0, 2**31 - 1), 108_000, "cut a game off after this many frames")
    add("--eval-interval", number(1), 250_000, "steps between evaluations")
    add("--eval-n-steps", number(1), None, "the length of an evaluation, and of --demo")
    add("--load", str, "", "start from a saved agent, or a run's best", metavar="DIR")
    add("--resume", str, "", "go on with the run in DIR, or start one there", metavar="DIR")
    add("--checkpoint-seconds", number(1, whole=False), 300, "time between checkpoints")
    add("--max-restarts", number(0), 0, "how many crashed workers to replace (default: 0)")
    add("--mirror", str, None, "copy each save to here, such as s3://bucket/run", metavar="URL")
    add("--log-level", number(0, 50), 20, "10 for debug, 20 for info, 30 for warnings only")
    switch("--demo", "evaluate instead of training")
    switch("--load-pretrained", "evaluate the included agent for --env")
    switch("--monitor", "write videos into the output folder")
    switch("--render", "show the game in a window")
    switch("--profile", "print where a step's time goes")
    switch("--tensorboard", "log evaluations for TensorBoard too")
    return parser


def read_flags(description: str) -> argparse.Namespace:
    """The command line, on top of the flags that a loaded or resumed run was started with."""
    parser = make_parser(description)
    args = parser.parse_args()
    if args.resume and (args.demo or args.load_pretrained):
        parser.error("--resume trains; to evaluate a run, use --demo --load DIR")
    if args.load_pretrained:
        if args.load:
            parser.error("--load and --load-pretrained both name an agent; give one")
        folder = PRETRAINED / game_name(args.env)
        if not folder.exists():
            games = ", ".join(sorted(path.name for path in PRETRAINED.glob("*"))) or "none"
            parser.error(f"there is no pretrained agent for {args.env}; included: {games}")
        parser.set_defaults(load=str(folder), demo=True)
        args = parser.parse_args()

    if args.resume:
        saved = {
            k: v for k, v in flags_of_run(args.resume, args.mirror).items() if k not in NOT_RESUMED
        }
    else:
        saved = saved_metadata(args.load).get("flags", {}) if args.load else {}
        saved = {name: saved[name] for name in ("env", "preset") if name in saved}
    parser.set_defaults(**{**saved, "processes": None})
    args = parser.parse_args()

    if game_name(args.env) != game_name(saved.get("env", args.env)):
        source = args.resume or args.load
        parser.error(f"{source} was trained on {saved['env']}, not {args.env}; leave --env out")
    if None not in (args.workers, args.processes) and args.workers != args.processes:
        parser.error(f"got both {args.workers} and {args.processes} workers; give one count")
    args.processes = args.workers or args.processes or saved.get("processes", 16)
    del args.workers
    for name, (paper, fast) in DEFAULTS.items():
        if getattr(args, name) is None:
            setattr(args, name, fast if args.preset else paper)
    if args.tensorboard and not importlib.util.find_spec("tensorboard"):
        parser.error('--tensorboard needs an extra; run pip install ".[tensorboard]"')
    if args.mirror:
        try:
            fsspec.get_filesystem_class(fsspec.utils.get_protocol(args.mirror))
        except (ValueError, ImportError) as error:
            parser.error(f'--mirror cannot be used: {error}. For s3://, run pip install ".[s3]"')
    args.resume = args.resume and os.path.abspath(os.path.expanduser(args.resume))
    return args


def flags_of_run(folder: str, mirror: str | None) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # Unless it has saved nothing yet.
        return {**saved_metadata(folder).get("flags", {}), "load": ""}
    path = Path(folder).expanduser() / "args.txt"
    if mirror and not path.exists():
        with contextlib.suppress(Exception), fsspec.open(f"{mirror.rstrip('/')}/args.txt") as file:
            return {**json.load(file), "load": ""}  # The trainer reports a store that is down.
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Delete it, and give the flags.") from None
