"""Flags from declared settings, for the command and for scripts."""

import argparse
import dataclasses
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn, Self

from asyncrl.config.options import HOOK, did_you_mean
from asyncrl.config.run import RunConfig
from asyncrl.config.settings import Setting, declared


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options |= {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
        super().__init__(*args, **options)

    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith("?") else "."
        self.exit(2, f"error: {message.rstrip('.')}{stop} See {self.prog} --help.\n")


def add_flags(parser: Any, settings: Mapping[str, Setting]) -> None:
    """A flag that is not given reads as None. Dashes and underscores are alike."""
    for name, declaration in settings.items():
        how, text = _how_to_read(declaration), declaration.describe().replace("%", "%%")
        if declaration.flag == "":
            optional = {} if declaration.default is dataclasses.MISSING else {"nargs": "?"}
            metavar = {"metavar": declaration.metavar or name.upper()}
            choices = ", ".join(typing.get_args(declaration.kind))
            text = f"{text}: {choices}" if choices else text
            parser.add_argument(name, help=text, **how | optional | metavar)
        elif declaration.flag:
            parser.add_argument(f"--{name.replace('_', '-')}", help=text, **how)
            if "_" in name:
                parser.add_argument(f"--{name}", help=argparse.SUPPRESS, **how)


def _how_to_read(declaration: Setting) -> dict[str, Any]:
    class Checked(argparse.Action):
        def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
            try:
                if declaration.is_repeated:
                    value = [*(getattr(args, self.dest) or ()), value]
                if value is not None:
                    setattr(args, self.dest, declaration.check(flag or self.dest, value))
            except ValueError as error:
                parser.error(str(error))

    kind = declaration.kind
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    usual = f"{{{','.join(parts)}}}" if origin is Literal else None if kind is str else "N"
    count = {Sequence: "+", tuple: len(parts)}.get(origin)
    count = None if declaration.is_repeated else count
    return {"action": Checked, "metavar": declaration.metavar or usual, "nargs": count}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScriptFlags(RunConfig):
    """A script's flags: those of `RunConfig`, and the fields that a subclass adds with `setting`.

    Attributes:
        spellings: The flags whose names differ from their fields'.
        left_out: The fields that get no flag.
    """

    spellings: ClassVar[Mapping[str, str]] = {
        "use_tensorboard": "tensorboard",
        "eval_n_episodes": "eval_n_runs",
    }
    left_out: ClassVar[Iterable[str]] = ()

    hook: Sequence[str] | None = dataclasses.field(default=None, metadata={Setting: HOOK})

    @classmethod
    def flags(cls) -> dict[str, Setting]:
        found = declared(cls).items()
        shown = {k: x for k, x in found if x.flag is not None and k not in cls.left_out}
        return {cls.spellings.get(name, name): x for name, x in shown.items()}

    @classmethod
    def parse(cls, description: str | None) -> dict[str, Any]:
        """The flags that the command line gives, each of them checked."""
        flags = cls.flags()
        words = [name.upper() for name, x in flags.items() if not x.flag]
        parser = Parser(usage=" ".join(["%(prog)s", *words, "[options]"]), description=description)
        of_run = {cls.spellings.get(name, name) for name in declared(RunConfig)}
        add_flags(parser, {name: x for name, x in flags.items() if name not in of_run})
        group = parser.add_argument_group("the run")
        add_flags(group, {name: x for name, x in flags.items() if name in of_run})
        args, unknown = parser.parse_known_args()
        if unknown:
            known = [f"--{name.replace('_', '-')}" for name in flags]
            advice = did_you_mean(word := unknown[0].partition("=")[0], known, "")
            parser.error(f"unrecognized arguments: {word}. {advice}".strip())
        return {name: value for name, value in vars(args).items() if value is not None}

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        """A flag that is None or empty keeps its default."""
        names = {flag: name for name, flag in cls.spellings.items()}
        return cls(**{names.get(k, k): x for k, x in flags.items() if x not in (None, "")})

    def as_flags(self) -> dict[str, Any]:
        """For a record of the run, which `from_flags` reads."""
        names = {flag: name for name, flag in self.spellings.items()}
        return {flag: getattr(self, names.get(flag, flag)) for flag in self.flags()}

    def for_trainer(self) -> dict[str, Any]:
        """The keywords for either trainer: the length of the run, and what is not as usual."""
        always = ("steps", "eval_interval", "eval_n_steps", "eval_n_episodes")
        usual = {name: x.default for name, x in declared(RunConfig).items()}
        values = {name: getattr(self, name) for name in usual}
        return {name: x for name, x in values.items() if name in always or x != usual[name]}
