"""The Atari scripts' flags. Every value is checked here, before any folder is made."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from asyncrl import trust
from asyncrl.checks import import_extra
from asyncrl.config import ScriptFlags, setting
from asyncrl.experiments import saved_metadata
from asyncrl.experiments.store.remote import SECONDS_TO_ANSWER, Remote
from asyncrl.named import find_hooks
from asyncrl.utils import available_cores
from asyncrl.wrappers.atari_wrappers import game_name

PRETRAINED = Path(__file__).parent / "pretrained"
DEMO_GAMES = 10
AUTO = {"auto": available_cores()}
NOT_RESUMED = {"resume", "load_pretrained", "demo", "render", "workers"}
# These describe a saved agent itself.
LOADED = ("env", "preset", "use_lstm", "algorithm", "dueling", "c51", "noisy_net_sigma")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AtariFlags(ScriptFlags):
    """The flags that all the scripts have. Each script adds its own."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {}
    unnamed_preset: ClassVar[str | None] = None  # That of a saved agent which names none.
    left_out = ("max_updates",)

    workers: int | None = setting(None, "optional; as --processes", 1, 512, flag="", words=AUTO)
    env: str = setting("BreakoutNoFrameskip-v4", "such as Pong, space_invaders or ALE/Pong-v5")
    seed: int = setting(0, "the seed of the whole run", 0, 2**31 - 1)
    outdir: str = setting("results", "each run gets a new folder in here", metavar="DIR")
    lr: float = setting(7e-4, "the first learning rate, which falls to 0")
    t_max: int = setting(5, "the most steps between updates")
    backend: Literal["auto", "torch", "compiled"] = setting("auto", "what runs the network")
    max_frames: int = setting(108_000, "cut a game off after this many frames", 0, 2**31 - 1)
    load: str | None = setting(None, "start from a saved agent, or a run's best", metavar="DIR")
    resume: str | None = setting(None, "go on with the run in DIR, or start one", metavar="DIR")
    log_level: int = setting(20, "10 for debug, 20 for info, 30 for warnings only", 0, 50)
    demo: bool = setting(False, "evaluate instead of training")
    monitor: bool = setting(False, "write videos into the output folder")
    render: bool = setting(False, "show the game in a window")

    processes: int = setting(16, "how many workers, or auto for one a core", 1, 512, words=AUTO)
    eval_interval: int = 250_000
    eval_n_steps: int | None = 125_000
    eval_n_episodes: int | None = None

    @classmethod
    def read(cls, description: str) -> Self:
        """The command line, on top of the flags that a loaded or resumed run was started with."""
        for name, preset in cls.presets.items():
            values = ", ".join(f"--{k.replace('_', '-')} {x}" for k, x in preset.items())
            description += f"\n--preset {name} has other defaults:\n{values}"
        given = cls.parse(description)
        workers = given.pop("workers", None)
        if workers and (processes := given.setdefault("processes", workers)) != workers:
            raise ValueError(f"Got both {workers} and {processes} workers; give one count.")
        if "resume" in given and (given.get("demo") or given.get("load_pretrained")):
            raise ValueError("--resume trains; to evaluate a run, use --demo --load DIR.")
        if given.get("load_pretrained"):
            given |= {"load": find_pretrained(given.get("env", cls.env), given), "demo": True}
        if "resume" in given:
            given["resume"] = os.path.abspath(os.path.expanduser(given["resume"]))

        source, saved = given.get("resume") or given.get("load"), saved_flags(given)
        if foreign := [name for name in saved if name not in cls.flags()]:
            flag = foreign[0].replace("_", "-")
            raise ValueError(f"{source} is from another script, which has --{flag}; use that one.")
        if cls.unnamed_preset and (saved or given.get("load")):
            saved["preset"] = saved.get("preset") or cls.unnamed_preset
        flags = saved | given
        for name in ("mirror", "ray"):  # A run from elsewhere does not choose where we connect.
            trust.trust_address(name, given.get(name))
            trust.require_trusted_address(source, name, flags.get(name))
        find_hooks(flags.get("hook"), None if "hook" in given else source)
        flags = cls.presets.get(flags.get("preset"), {}) | flags
        if "eval_n_steps" in given:
            games = {"eval_n_episodes": given.get("eval_n_runs")}
        else:
            games = {
                "eval_n_episodes": flags.get("eval_n_runs") or DEMO_GAMES,
                "eval_n_steps": None,
            }
        is_by_games = flags.get("demo") or flags.get("eval_n_runs")
        args = cls.from_flags({k: x for k, x in flags.items() if k != "eval_n_runs"})
        args = dataclasses.replace(args, **games) if is_by_games else args
        if game_name(args.env) != game_name(saved.get("env", args.env)):
            raise ValueError(
                f"{source} was trained on {saved['env']}, not {args.env}; leave --env out."
            )
        if args.use_tensorboard:
            import_extra("tensorboard", "tensorboard")
        if args.mirror:
            Remote(args.mirror, {})  # It checks the URL.
        return args


def find_pretrained(env: str, given: dict[str, Any]) -> str:
    if "load" in given:
        raise ValueError("--load and --load-pretrained both name an agent; give one.")
    if not (folder := PRETRAINED / game_name(env)).exists():
        games = ", ".join(sorted(path.name for path in PRETRAINED.glob("*"))) or "none"
        raise ValueError(f"There is no pretrained agent for {env}; included: {games}.")
    return str(folder)


def saved_flags(given: dict[str, Any]) -> dict[str, Any]:
    if "resume" in given:
        saved = flags_of_run(given["resume"], given.get("mirror"))
        return {name: value for name, value in saved.items() if name not in NOT_RESUMED}
    saved = saved_metadata(given["load"]).get("flags", {}) if "load" in given else {}
    if "n_hidden_layers" in saved:
        raise ValueError(f"{given['load']} is from a script in examples/gym; use that one.")
    return {name: saved[name] for name in LOADED if name in saved}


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
