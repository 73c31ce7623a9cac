"""The commands and their flags."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import asyncrl
from asyncrl.config import options
from asyncrl.config.options import Check, Option, count, did_you_mean, real, text
from asyncrl.typed import read_value

_ENV = "a Gymnasium id, an Atari game, or module:factory for your own"
_RUN = "a run's folder, one of its saves, or a policy file"
_EXAMPLES = """for example:
  asyncrl train a3c CartPole-v1 --outdir runs/a
  asyncrl eval runs/a
  asyncrl plot runs/a --out curve.png
  asyncrl watch runs/a --video cartpole.gif"""
_SEED = Option(count(0, 2**32 - 1), "N", "of the games (default: 0)")
_FPS = Option(real(0.1, 1000), "N", "steps a second (default: the env's own)")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(
            2, f"error: {message.rstrip('.')}{'.' * (message[-1] != '?')} See {self.prog} --help.\n"
        )


def read_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    """A setting that was not given is None."""
    layout: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    parser = _Parser("asyncrl", description=asyncrl.__doc__, epilog=_EXAMPLES, **layout)
    parser.add_argument("--version", action="version", version=asyncrl.__version__)
    choices = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, (usage, summary, add_flags) in _COMMANDS.items():
        usage = f"asyncrl {name} {usage} [options]"
        command = choices.add_parser(
            name, help=summary, usage=usage, description=f"{summary.capitalize()}.", **layout
        )
        add_flags(command)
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
        if args.command == "resume" and word.lstrip("-").replace("-", "_") in options.FLAGS:
            advice = "A run keeps that setting; to change it, train a new one with --load RUN."
        command.error(f"{command.prog} does not take {word}. {advice}".strip())
    return args


def _train(command: argparse.ArgumentParser) -> None:
    _add_word(command, "algorithm", "ALGO", ", ".join(options.ALGORITHMS), nargs="?")
    _add_word(command, "env", "ENV", _ENV, nargs="?")
    command.add_argument("--env", dest="named_env", help=argparse.SUPPRESS)
    _add(command, config=Option(text, "FILE", "a TOML file of these settings; flags go on top"))
    _add_pairs(command, "--set", "agent", "any other setting of the agent, such as t_max=8")
    _add_pairs(command, "--env-arg", "env_args", "a keyword for making the env")
    for title, group in options.GROUPS.items():
        _add(command.add_argument_group(title), **group)


def _resume(command: argparse.ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN", help="a run's folder")
    _add(command, env=Option(text, "ENV", "name the env of a run from elsewhere, to trust it"))
    for title in ("how long", "running"):
        group = options.GROUPS[title].items()
        own = {name: x._replace(help=x.help.partition(" (default")[0]) for name, x in group}
        _add(command.add_argument_group(f"{title} (default: as the run was)"), **own)


def _add_player(command: argparse.ArgumentParser, episodes: str) -> None:
    command.add_argument("run", metavar="RUN", help=_RUN)
    command.add_argument("--last", action="store_true", help="play the last save, not the best")
    _add(
        command, episodes=Option(count(), "N", f"how many games (default: {episodes})"), seed=_SEED
    )
    sample = "draw actions from the policy, or take its likeliest (default: as in evaluation)"
    _add(command, sample=Option(options.switch, None, sample))
    _add(command, env=Option(text, "ENV", "play another env, or name the run's own to trust it"))


def _eval(command: argparse.ArgumentParser) -> None:
    _add_player(command, "100, or 10 for Atari")
    command.add_argument("--json", action="store_true", help="print one JSON object")


def _watch(command: argparse.ArgumentParser) -> None:
    _add_player(command, "1 in a video; else until the window is closed")
    _add(
        command, video=Option(text, "FILE", "write an .mp4 or a .gif, and show no window"), fps=_FPS
    )
    _add(command, max_steps=Option(count(), "N", "stop after this many steps in all"))


def _play(command: argparse.ArgumentParser) -> None:
    _add_word(command, "env", "ENV", _ENV)
    _add_pairs(command, "--env-arg", "env_args", "a keyword for making the env")
    _add_pairs(command, "--key", "keys", "a key's action, as in left=0, a+b=3 or none=1")
    _add(command, out=Option(text, "FILE", "for the recording (default: a new .npz file here)"))
    _add(command, episodes=Option(count(), "N", "how many (default: until the window is closed)"))
    _add(command, fps=_FPS, seed=_SEED)


def _plot(command: argparse.ArgumentParser) -> None:
    command.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder, or one of runs")
    _add(command, out=Option(text, "FILE", "a .png, .svg or .pdf (default: curve.png)"))
    _add(command, x=Option(options.choice("steps", "time"), "AXIS", "steps (the default) or time"))
    shown = "a panel for each: score and training (the default), loss, mean_q, or any column"
    _add(command, y=Option(options.several(text), ("NAME",), shown))


_COMMANDS: dict[str, tuple[str, str, Callable[[argparse.ArgumentParser], None]]] = {
    "train": ("ALGO ENV", "train an agent", _train),
    "resume": ("RUN", "go on with a run", _resume),
    "eval": ("RUN", "measure a trained agent", _eval),
    "watch": ("RUN", "see it play, in a window or a video", _watch),
    "play": ("ENV", "play by keyboard, and record demonstrations", _play),
    "plot": ("RUN...", "draw learning curves", _plot),
}


def _checking(check: Check) -> type[argparse.Action]:
    class Checking(argparse.Action):
        def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
            try:
                setattr(args, self.dest, None if value is None else check(flag or self.dest, value))
            except ValueError as error:
                parser.error(str(error))

    return Checking


def _add(command: Any, **group: Option) -> None:
    for name, (check, metavar, help) in group.items():
        how: dict[str, Any] = {"action": _checking(check), "metavar": metavar}
        if metavar is None:
            how = {"action": argparse.BooleanOptionalAction}
        elif isinstance(metavar, tuple):
            how |= {"nargs": len(metavar)} if metavar[1:] else {"nargs": "+", "metavar": metavar[0]}
        command.add_argument(f"--{name.replace('_', '-')}", help=help, **how)
        if "_" in name:
            command.add_argument(f"--{name}", help=argparse.SUPPRESS, **how)


def _add_word(command: Any, name: str, metavar: str, help: str, **more: Any) -> None:
    command.add_argument(
        name, metavar=metavar, help=help, action=_checking(options.CHECKS[name]), **more
    )


def _add_pairs(command: argparse.ArgumentParser, flag: str, name: str, help: str) -> None:
    def read(words: str) -> tuple[str, Any]:
        key, is_pair, value = words.partition("=")
        if not (key and is_pair):
            raise argparse.ArgumentTypeError(f"got {words!r}; write NAME=VALUE")
        read = read_value(value := value.strip())
        if read == value and value.startswith(("(", "[", "{")):
            raise argparse.ArgumentTypeError(
                f"cannot read {value!r}; close its brackets, and put any text in quotes"
            )
        return key.strip().replace("-", "_"), read

    command.add_argument(
        flag, dest=name, type=read, action="append", default=[], metavar="NAME=VALUE", help=help
    )
