"""The Atari scripts' command line. Every value is checked here, before any folder is made."""

import argparse
import contextlib
import importlib.util
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from asyncrl import trust
from asyncrl.experiments import saved_metadata
from asyncrl.experiments.store.remote import SECONDS_TO_ANSWER, Remote
from asyncrl.utils import available_cores
from asyncrl.wrappers.atari_wrappers import game_name

PRETRAINED = Path(__file__).parent / "pretrained"
DEFAULTS = {
    "processes": 16,
    "env": "BreakoutNoFrameskip-v4",
    "seed": 0,
    "outdir": "results",
    "t_max": 5,
    "lr": 7e-4,
    "envs_per_worker": 1,
    "backend": "auto",
    "max_frames": 108_000,
    "eval_interval": 250_000,
    "checkpoint_seconds": 300,
    "max_restarts": 0,
    "log_level": 20,
}
NOT_RESUMED = {"resume", "load_pretrained", "demo", "render", "workers"}
# These describe a saved agent itself.
LOADED = ("env", "preset", "use_lstm", "algorithm", "dueling", "c51", "noisy_net_sigma")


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


REAL = number(0, whole=False)


class Parser(argparse.ArgumentParser):
    """The flags that all the scripts have. Each adds its own, with their `defaults`."""

    def __init__(
        self,
        description: str,
        defaults: dict[str, Any],
        presets: dict[str, dict[str, Any]] | None = None,
        has_rollouts: bool = True,
    ) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=layout)
        self.defaults, self.presets = DEFAULTS | defaults, presets or {}
        add, switch = self.add, self.switch
        add("workers", worker_count, "the same as --processes", nargs="?")
        add("--processes", worker_count, "how many workers, or auto for one a core")
        add("--env", str, "such as Pong, space_invaders or ALE/Pong-v5")
        add("--steps", number(1), "steps to train for, of 4 frames each")
        add("--seed", number(0, 2**31 - 1), "the seed of the whole run")
        add("--outdir", str, "each run gets a new folder in here")
        if has_rollouts:
            add("--t-max", number(1), "the most steps between updates")
            add("--lr", REAL, "the first learning rate, which falls to 0")
            switch("--synchronous", "make one update from all workers' rollouts")
        add("--envs-per-worker", number(1, 256), "games that each worker plays in turn")
        add("--backend", str, "what runs the network", choices=["auto", "torch", "compiled"])
        add("--max-frames", number(0, 2**31 - 1), "cut a game off after this many frames")
        add("--eval-interval", number(1), "steps between evaluations")
        add("--load", str, "start from a saved agent, or a run's best", metavar="DIR")
        add("--resume", str, "go on with the run in DIR, or start one there", metavar="DIR")
        add("--checkpoint-seconds", number(1, whole=False), "time between checkpoints")
        add("--max-restarts", number(0), "how many crashed workers to replace")
        add("--mirror", str, "copy each save to here, such as s3://bucket/run", metavar="URL")
        add("--log-level", number(0, 50), "10 for debug, 20 for info, 30 for warnings only")
        switch("--demo", "evaluate instead of training")
        switch("--monitor", "write videos into the output folder")
        switch("--render", "show the game in a window")
        switch("--profile", "print where a step's time goes")
        switch("--tensorboard", "log for TensorBoard too")

    def add(self, flag: str, kind: Any, text: str, **more: Any) -> None:
        name, sources = flag[2:].replace("-", "_"), {"default": self.defaults, **self.presets}
        shown = [f"{label}: {values[name]}" for label, values in sources.items() if name in values]
        text += f" ({'; '.join(shown)})" * bool(shown)
        self.add_argument(flag, type=kind, help=text, **more)

    def switch(self, flag: str, text: str) -> None:
        self.add_argument(flag, action="store_true", help=text)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")

    def read(self) -> argparse.Namespace:
        """The command line, on top of the flags that a loaded or resumed run was started with."""
        args = self.parse_args()
        pretrained = vars(args).get("load_pretrained")
        if args.resume and (args.demo or pretrained):
            self.error("--resume trains; to evaluate a run, use --demo --load DIR")
        if pretrained:
            self.set_defaults(load=self._find_pretrained(args), demo=True)
            args = self.parse_args()

        if args.resume:
            saved = flags_of_run(args.resume, args.mirror)
            saved = {name: value for name, value in saved.items() if name not in NOT_RESUMED}
        else:
            saved = saved_metadata(args.load).get("flags", {}) if args.load else {}
            if "n_hidden_layers" in saved:
                self.error(f"{args.load} is from a script in examples/gym; use that one")
            saved = {name: saved[name] for name in LOADED if name in saved}
        source = args.resume or args.load
        if foreign := [name for name in saved if name not in vars(args)]:
            flag = foreign[0].replace("_", "-")
            self.error(f"{source} is from another script, which has --{flag}; use that one")
        for name in ("mirror", "ray"):  # A run from elsewhere does not choose where we connect.
            trust.trust_address(name, named := vars(args).get(name))
            trust.require_trusted_address(source, name, named or saved.get(name))
        self.set_defaults(**{**saved, "processes": None})
        args = self.parse_args()

        if None not in (args.workers, args.processes) and args.workers != args.processes:
            self.error(f"got both {args.workers} and {args.processes} workers; give one count")
        args.processes = args.workers or args.processes or saved.get("processes")
        del args.workers
        for name, value in (self.defaults | self.presets.get(vars(args).get("preset"), {})).items():
            if getattr(args, name, False) is None:
                setattr(args, name, value)
        if game_name(args.env) != game_name(saved.get("env", args.env)):
            self.error(f"{source} was trained on {saved['env']}, not {args.env}; leave --env out")
        self._check_together(args)
        args.resume = args.resume and os.path.abspath(os.path.expanduser(args.resume))
        return args

    def _find_pretrained(self, args: argparse.Namespace) -> str:
        if args.load:
            self.error("--load and --load-pretrained both name an agent; give one")
        env = args.env or self.defaults["env"]
        if not (folder := PRETRAINED / game_name(env)).exists():
            games = ", ".join(sorted(path.name for path in PRETRAINED.glob("*"))) or "none"
            self.error(f"there is no pretrained agent for {env}; included: {games}")
        return str(folder)

    def _check_together(self, args: argparse.Namespace) -> None:
        if vars(args).get("synchronous") and args.max_restarts:
            self.error("--synchronous cannot replace a worker; leave out --max-restarts")
        if args.tensorboard and not importlib.util.find_spec("tensorboard"):
            self.error('--tensorboard needs an extra; run pip install ".[tensorboard]"')
        if args.mirror:
            try:
                Remote(args.mirror, {})
            except (ValueError, ImportError) as error:
                self.error(str(error))


def flags_of_run(folder: str, mirror: str | None) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # Unless it has saved nothing yet.
        return {**saved_metadata(folder).get("flags", {}), "load": ""}
    path = Path(folder).expanduser() / "args.txt"
    if mirror and not path.exists():
        remote = Remote(mirror, {})
        # A store that is down is an error, or the run would resume with other flags than its own.
        if content := remote.ask(lambda: remote.read_if_present("args.txt"), SECONDS_TO_ANSWER):
            return {**json.loads(content), "load": ""}
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Delete it, and give the flags.") from None
