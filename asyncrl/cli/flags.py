"""The commands and their flags."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import asyncrl
from asyncrl.config.options import FLAGS, GROUPS, KEYS, STUDY, TUNE, did_you_mean
from asyncrl.config.parser import Parser, add_flags
from asyncrl.config.settings import Setting
from asyncrl.typed import read_value

_RUN = "a run's folder, one of its saves, or a policy file"
_EXAMPLES = """for example:
  asyncrl train a3c CartPole-v1 --outdir runs/a
  asyncrl eval runs/a
  asyncrl plot runs/a --out curve.png
  asyncrl watch runs/a --video cartpole.gif"""
_SEED = dataclasses.replace(FLAGS["seed"], help="of the games")
_FPS = Setting("steps a second", 0.1, 1000, shown="the env's own", kind=float)
_ENV_ARGUMENT = "a keyword for making the env"
_CREDENTIAL = "an argument of the env that is a credential, and so was not saved"


def read_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    """A setting that was not given is None."""
    parser = Parser("asyncrl", description=asyncrl.__doc__, epilog=_EXAMPLES)
    parser.add_argument("--version", action="version", version=asyncrl.__version__)
    choices = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, (usage, summary, declare) in _COMMANDS.items():
        usage, description = f"asyncrl {name} {usage} [options]", f"{summary.capitalize()}."
        command = choices.add_parser(name, help=summary, usage=usage, description=description)
        declare(command)
        command.add_argument("--traceback", action="store_true", help="show an error in full")
    args, unknown = parser.parse_known_args(argv)
    if args.command is None:
        parser.print_help()
        parser.exit(2)
    if unknown:
        command, word = choices.choices[args.command], unknown[0].partition("=")[0]
        known = [flag for flag in command._option_string_actions if "_" not in flag]
        more = "For the agent's other settings, use --set NAME=VALUE." * ("--set" in known)
        advice = did_you_mean(word, known, more) if word.startswith("-") else ""
        if args.command == "resume" and word.lstrip("-").replace("-", "_") in FLAGS:
            advice = "A run keeps that setting; to change it, train a new one with --load RUN."
        command.error(f"{command.prog} does not take {word}. {advice}".strip())
    return args


def _train(command: Parser) -> None:
    config = Setting("a TOML file of these settings; flags go on top", metavar="FILE")
    add_flags(command, {"algorithm": KEYS["algorithm"], "env": KEYS["env"], "config": config})
    command.add_argument("--env", dest="named_env", help=argparse.SUPPRESS)
    _add_pairs(command, "--set", "agent", "any other setting of the agent, such as t_max=8")
    _add_pairs(command, "--env-arg", "env_args", _ENV_ARGUMENT)
    for title, group in GROUPS.items():
        add_flags(command.add_argument_group(title), group)


def _study(command: Parser) -> None:
    group = _add_many_runs(command, STUDY)
    vary = "try each value, as in lr=1e-3,3e-4 or env_args.size=4,8; may be repeated"
    _add_pairs(group, "--vary", "vary", vary, _read_values)


def _tune(command: Parser) -> None:
    group = _add_many_runs(command, TUNE)
    space = "search only these, as in lr=1e-4..1e-2 or t_max=8,32; may be repeated"
    _add_pairs(group, "--space", "space", space, _read_values)


def _add_many_runs(command: Parser, own: dict[str, Setting]) -> Any:
    """`train`'s flags, and a group of the command's own, which it returns."""
    names = {
        "algorithm": Setting("as for train, or several: a3c,dqn", metavar="ALGO", flag=""),
        "env": Setting("as for train, or several: CartPole-v1,Acrobot-v1", flag=""),
        "config": Setting("a TOML file of these settings; flags go on top", metavar="FILE"),
    }
    add_flags(command, names)
    command.add_argument("--env", dest="named_env", help=argparse.SUPPRESS)
    _add_pairs(command, "--set", "agent", "any other setting of the agent, such as t_max=8")
    _add_pairs(command, "--env-arg", "env_args", _ENV_ARGUMENT)
    add_flags(whole := command.add_argument_group("the runs as a whole"), own)
    differences = {
        "workers": dataclasses.replace(FLAGS["workers"], shown="1"),
        "mode": dataclasses.replace(FLAGS["mode"], shown="async, or in-process for dqn and impala"),
        "seed": dataclasses.replace(FLAGS["seed"], help="use this one seed", default=None),
    }
    for title, group in GROUPS.items():
        flags = {name: differences.get(name, x) for name, x in group.items() if name not in own}
        add_flags(command.add_argument_group(title), flags)
    return whole


def _resume(command: Parser) -> None:
    command.add_argument("run", metavar="RUN", help="a run's folder")
    _add_names(command, "name the run's env, if it has no name or is from elsewhere")
    for title in ("how long", "running"):
        group = GROUPS[title].items()
        own = {name: dataclasses.replace(x, default=None, shown=None) for name, x in group}
        add_flags(command.add_argument_group(f"{title} (default: as the run was)"), own)


def _add_player(command: Parser, episodes: str, **more: Setting) -> None:
    command.add_argument("run", metavar="RUN", help=_RUN)
    command.add_argument("--last", action="store_true", help="play the last save, not the best")
    sample = "draw actions from the policy, or take its likeliest"
    flags = {
        "episodes": Setting("how many games", shown=episodes, kind=int),
        "seed": _SEED,
        "sample": Setting(sample, shown="as in evaluation", kind=bool),
    }
    add_flags(command, flags | more)
    _add_names(command, "play another env, or name the run's own")


def _add_names(command: Parser, env: str) -> None:
    group = command.add_argument_group("what the run could not save, or you have yet to trust")
    code = {x: dataclasses.replace(FLAGS[x], help=f"the run's {x}") for x in ("model", "encoder")}
    limit = dataclasses.replace(FLAGS["max_episode_len"], shown="as the run was")
    add_flags(group, {"env": Setting(env), "max_episode_len": limit, **code})
    _add_pairs(group, "--set", "agent", "such as phi=mine:scale or agent_class=mine:MyA3C")
    _add_pairs(group, "--env-arg", "env_args", _CREDENTIAL)


def _eval(command: Parser) -> None:
    _add_player(command, "100, or 10 for Atari")
    command.add_argument("--json", action="store_true", help="print one JSON object")


def _watch(command: Parser) -> None:
    _add_player(
        command,
        "1 in a video; else until the window is closed",
        video=Setting("write an .mp4 or a .gif, and show no window", metavar="FILE"),
        fps=_FPS,
        max_steps=Setting("stop after this many steps in all", kind=int),
    )


def _export(command: Parser) -> None:
    command.add_argument("run", metavar="RUN", help=_RUN)
    command.add_argument("--last", action="store_true", help="take the last save, not the best")
    sample = "draw actions from the policy, or take its likeliest"
    flags = {
        "out": Setting("an .onnx or a .pt2", metavar="FILE", shown="policy.onnx"),
        "sample": Setting(sample, shown="as in evaluation", kind=bool),
        "action_mask": Setting("take one as an input", shown="as in training", kind=bool),
    }
    add_flags(command, flags)
    _add_names(command, "name the run's env")


def _play(command: Parser) -> None:
    flags = {
        "env": dataclasses.replace(KEYS["env"], default=dataclasses.MISSING),
        "out": Setting("for the recording", metavar="FILE", shown="a new .npz file here"),
        "episodes": Setting("how many", shown="until the window is closed", kind=int),
        "fps": _FPS,
        "seed": _SEED,
    }
    add_flags(command, flags)
    _add_pairs(command, "--env-arg", "env_args", _ENV_ARGUMENT)
    _add_pairs(command, "--key", "keys", "a key's action, as in left=0, a+b=3 or none=1")


def _plot(command: Parser) -> None:
    command.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or one of runs")
    panels = "a panel for each: score and training (the default), loss, mean_q, or any column"
    flags = {
        "out": Setting("a .png, .svg or .pdf", metavar="FILE", shown="curve.png"),
        "x": Setting("the horizontal axis", shown="steps", kind=Literal["steps", "time"]),
        "y": Setting(panels, metavar="NAME", kind=Sequence[str]),
    }
    add_flags(command, flags)


def _report(command: Parser) -> None:
    command.add_argument("runs", metavar="RUN", nargs="+", help="a folder with runs at any depth")
    kinds = command.add_mutually_exclusive_group()
    for kind in ("json", "csv", "markdown", "latex"):
        text = f"print it as {kind}"
        kinds.add_argument(f"--{kind}", dest="kind", action="store_const", const=kind, help=text)
    by_env = Setting("", kind=Sequence[str], is_repeated=True)
    flags = {
        "out": Setting("write an .html with curves too, or .json, .csv, .md, .tex", metavar="FILE"),
        "target": dataclasses.replace(
            by_env,
            help="give the steps and CPU seconds to this score; may be repeated",
            metavar="[ENV=]SCORE",
            shown="the env's reward_threshold",
        ),
        "bounds": dataclasses.replace(
            by_env,
            help="the scores that are normalised to 0 and 1; may be repeated",
            metavar="ENV=LOW,HIGH",
            shown="the lowest and highest seen, or random and human for Atari",
        ),
        "episodes": Setting("fresh games of each run", shown="100, or 10 for Atari", kind=int),
        "env": Setting("for runs that have no name for theirs, or that you have yet to trust"),
        "model": dataclasses.replace(FLAGS["model"], help="likewise"),
    }
    add_flags(command, flags)
    _add_pairs(command, "--env-arg", "env_args", _CREDENTIAL)


_COMMANDS = {
    "train": ("ALGO ENV", "train an agent", _train),
    "resume": ("RUN", "go on with a run", _resume),
    "study": ("ALGO,... ENV,...", "train each combination, on several seeds", _study),
    "tune": ("ALGO ENV,...", "search for good settings", _tune),
    "eval": ("RUN", "measure a trained agent", _eval),
    "watch": ("RUN", "see it play, in a window or a video", _watch),
    "export": ("RUN", "write its policy for a service to run", _export),
    "play": ("ENV", "play by keyboard, and record demonstrations", _play),
    "plot": ("RUN...", "draw learning curves", _plot),
    "report": ("RUN...", "compare runs over seeds, with intervals", _report),
}


def _read_one(value: str) -> Any:
    read = read_value(value := value.strip())
    if read == value and value.startswith(("(", "[", "{")):
        raise argparse.ArgumentTypeError(
            f"cannot read {value!r}; close its brackets, and put any text in quotes"
        )
    return read


def _read_values(words: str) -> list[Any]:
    """Split at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for part in re.findall(r"""(?s)"[^"]*"|'[^']*'|.""", words):
        depth += (part in "([{") - (part in ")]}")
        if part == "," and not depth:
            values.append("")
        else:
            values[-1] += part
    return [_read_one(value) for value in values if value.strip()]


def _add_pairs(
    command: Any, flag: str, name: str, help: str, read_words: Callable[[str], Any] = _read_one
) -> None:
    def read(words: str) -> tuple[str, Any]:
        key, is_pair, value = words.partition("=")
        if not (key and is_pair):
            raise argparse.ArgumentTypeError(f"got {words!r}; write NAME=VALUE")
        return key.strip().replace("-", "_"), read_words(value)

    metavar = "NAME=VALUE" if read_words is _read_one else "NAME=A,B"
    command.add_argument(
        flag, dest=name, type=read, action="append", default=[], metavar=metavar, help=help
    )
