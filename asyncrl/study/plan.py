"""What a study asks for, from a file, flags or keywords, and the combinations that it comes to."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from asyncrl.config.options import AGENT, DQN, KEYS, TABLES, TUNE, checked_value, did_you_mean
from asyncrl.config.toml_file import Config, checked, decoded, with_underscores
from asyncrl.credentials import hide

MOST_RUNS = 100_000
Settings = dict[str, Any]  # A config without tables: "steps", "agent.lr", "env_args.size".
_AXES = ("algorithm", "env")
_OF_A_LAYER = (*_AXES, "vary", "only")
_OF_THE_WHOLE = (*TUNE, "seed", "variants", "space")
_SEEDS = re.compile(r"(\d{1,10})(?: *[-–] *(\d{1,10}))?")  # noqa: RUF001


class Combination(NamedTuple):
    """The settings of runs that differ only in their seed.

    Attributes:
        name: Of its variant, or "".
        label: What tables call it, such as "a3c lr=0.001".
        varied: The keys of its settings that the label shows.
    """

    name: str
    label: str
    varied: list[str]
    settings: Settings

    def __str__(self) -> str:
        return f"{self.label} on {hide(self.settings['env'])}"


@dataclasses.dataclass
class Layer:
    """A study's top, a variant, a table under `only`, or the flags. Later ones go on top."""

    lists: dict[str, list[str]]  # Of algorithms and of envs.
    fixed: Settings
    varied: dict[str, list[Any]]
    only: dict[str, "Layer"]

    @classmethod
    def read(cls, fields: Any, place: str = "") -> "Layer":
        fields = with_underscores(table(place, fields))
        for name in fields.keys() & _OF_THE_WHOLE:
            raise ValueError(f"{name} is for the whole study; move it from [{place}] to the top.")
        known = [*_OF_A_LAYER, *_OF_THE_WHOLE]
        for name in fields.keys() - {*known, *KEYS, *TABLES, "format"}:
            if (advice := did_you_mean(name, [*known, *KEYS], "")).endswith(
                tuple(f" {x}?" for x in known)
            ):
                raise ValueError(f"There is no setting {name!r}. {advice}")
        lists = {axis: _names(axis, fields.pop(axis)) for axis in _AXES if axis in fields}
        varied = _read_varied(fields.pop("vary", {}))
        prefix, tables = f"{place}.only".lstrip("."), table("only", fields.pop("only", {}))
        only = {name: cls.read(x, f"{prefix}.{name}") for name, x in tables.items()}
        for name in (name for name, layer in only.items() if layer.lists):
            raise ValueError(f"[{prefix}.{name}] cannot choose algorithms or envs; use a variant.")
        fixed = flat(checked(fields))
        for key in fixed.keys() & varied.keys():
            raise ValueError(f"{short(key)} is both set and varied; keep one of them.")
        return cls(lists, fixed, varied, only)

    def that_apply(self, names: Sequence[str]) -> Iterator["Layer"]:
        """Itself, and its tables for any of these names."""
        yield self
        for name in dict.fromkeys(names):
            yield from self.only[name].that_apply(names) if name in self.only else ()

    def all_inside(self) -> Iterator[tuple[str, "Layer"]]:
        for name, layer in self.only.items():
            yield from [(name, layer), *layer.all_inside()]


@dataclasses.dataclass
class Plan:
    """Attributes: whole: The study's own settings, such as its seeds and its folder."""

    whole: dict[str, Any]
    top: Layer
    variants: dict[str, Layer]
    flags: Layer

    @classmethod
    def read(cls, file: Mapping[str, Any], flags: Mapping[str, Any], source: object) -> "Plan":
        try:
            whole, top, variants = _read_top(file)
        except ValueError as error:
            raise ValueError(f"In {source}: {error}") from None
        more, above, more_variants = _read_top(flags)
        if "space" in whole and "space" in more:
            more["space"] = dict(by_key("space", whole["space"])) | dict(
                by_key("space", more["space"])
            )
        return cls(whole | more, top, variants | more_variants, above)

    def combinations(self, seeds: int) -> list[Combination]:
        """Counts them before it makes any."""
        cells, count = [], 0
        for cell in self._cells():
            count += seeds * math.prod(map(len, cell[-1].values()))
            require_few(count)
            cells.append(cell)
        self._require_known_names()
        found = []
        for name, title, fixed, varied in cells:
            for values in itertools.product(*varied.values()):
                chosen = dict(zip(varied, values, strict=True))
                label = " ".join([title, *itertools.starmap(describe, chosen.items())])
                found.append(Combination(name, label, list(varied), fixed | chosen))
        first: dict[str, Combination] = {}
        for each in found if len(self.variants) > 1 else ():
            if (same := first.setdefault(repr(sorted(each.settings.items())), each)) is not each:
                raise ValueError(f"{same} and {each} have the same settings; change or drop one.")
        return found

    def _cells(self) -> Iterator[tuple[str, str, Settings, dict[str, list[Any]]]]:
        """For each variant, algorithm and env: a name, a title, and what is fixed and varied."""
        for name, variant in self.variants.items() or [("", Layer({}, {}, {}, {}))]:
            algorithms, envs = (self._choose(axis, variant) for axis in _AXES)
            for env, algorithm in itertools.product(envs, algorithms):
                fixed: Settings = {"algorithm": algorithm, "env": env}
                varied: dict[str, list[Any]] = {}
                for outer in (self.top, variant, self.flags):
                    for layer in outer.that_apply([algorithm, env, name]):
                        fixed = _without(fixed, layer.varied) | layer.fixed
                        varied = _without(varied, layer.fixed) | layer.varied
                is_named_enough = name and len(algorithms) == 1
                yield (
                    name,
                    name if is_named_enough else f"{name} {algorithm}".strip(),
                    fixed,
                    varied,
                )

    def _choose(self, axis: str, variant: Layer) -> list[str]:
        """The flags choose among a variant's own."""
        chosen = self.flags.lists.get(axis)
        if own := variant.lists.get(axis):
            return [x for x in own if not chosen or x in chosen]
        if not (found := chosen or self.top.lists.get(axis)):
            raise ValueError(
                f"There is no {axis} to train. Name them as in a3c,dqn CartPole-v1, or in a file."
            )
        return found

    def _require_known_names(self) -> None:
        layers = [self.top, *self.variants.values(), self.flags]
        known = {*self.variants, *(x for each in layers for xs in each.lists.values() for x in xs)}
        for name, _ in itertools.chain(*(layer.all_inside() for layer in layers)):
            if name not in known:
                advice = did_you_mean(name, known, "Put a name with a dot in quotes.")
                raise ValueError(
                    f"only has {name!r}, which is no algorithm, env or variant. {advice}"
                )
        cells = [(fixed["algorithm"], fixed["env"]) for _, _, fixed, _ in self._cells()]
        used = set(itertools.chain(*cells))
        for name in (x for xs in self.flags.lists.values() for x in xs if x not in used):
            raise ValueError(f"No variant runs {name}; name one that they have, or add a variant.")


def require_few(runs: int) -> None:
    if runs > MOST_RUNS:
        raise ValueError(f"That is over {MOST_RUNS:,} runs. Use fewer seeds, envs or values.")


def read_seeds(value: Any) -> Sequence[int]:
    """A count, a list, or text such as "3,100-109"."""
    if isinstance(value, str) and re.fullmatch(r" *\d{1,10}(e\d)? *", value):
        value = float(value)
    if isinstance(value, int | float):
        return range(KEYS["steps"].check("seeds", value))
    if isinstance(value, str):
        parts = [_SEEDS.fullmatch(x.strip()) for x in value.strip("[], ").split(",")]
        ranges = [range(int(x[1]), int(x[2] or x[1]) + 1) if x else () for x in parts]
        listed: Any = itertools.chain(*ranges) if all(ranges) else ()
    else:
        listed = value if isinstance(value, Iterable) else ()
    seeds = [KEYS["seed"].check("A seed", x) for x in itertools.islice(listed, MOST_RUNS + 1)]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(
            f"seeds is {value!r}; give a count such as 5, or different seeds: 100-109 or 3,5,8."
        )
    return seeds


def flat(config: Config) -> Settings:
    settings = {key_of(k): x for k, x in config.items() if k not in (*TABLES, "format")}
    return settings | {f"{t}.{k}": x for t in TABLES for k, x in config.get(t, {}).items()}


def nested(settings: Settings) -> Config:
    config: Config = {name: {} for name in TABLES}
    for key, value in settings.items():
        name, is_inside, inner = key.partition(".")
        if is_inside:
            config[name][inner] = value
        elif value is not None:
            config[key] = value
    return config


def key_of(name: str) -> str:
    """A name that is no setting of the run is one of the agent."""
    name = name.replace("-", "_")
    if (start := name.partition(".")[0]) != name and start not in TABLES:
        raise ValueError(f"There is no table {start!r}; write env_args.NAME or agent.NAME.")
    is_agents = start == name and (name not in KEYS or name in AGENT | DQN)
    return f"agent.{name}" if is_agents else name


def by_key(title: str, fields: Any) -> Iterator[tuple[str, Any]]:
    """The entries of a table of settings to vary or to search."""
    found: dict[str, Any] = {}
    for name, value in table(title, fields).items():
        is_table = name.replace("-", "_") in TABLES and isinstance(value, Mapping)
        for inner, item in (
            [(f"{name}.{k}", x) for k, x in value.items()] if is_table else [(name, value)]
        ):
            if inner in (*_AXES, *_OF_THE_WHOLE) or not KEYS.get(inner, KEYS["seed"]).flag:
                raise ValueError(
                    f"{title} cannot have {inner}. List algorithms, envs and seeds by themselves."
                )
            if (key := key_of(inner)) in found:
                raise ValueError(f"{title} has {short(key)} twice; keep one of them.")
            found[key] = item
    yield from found.items()


def checked_setting(key: str, value: Any) -> Any:
    """None stands for a run's default. The agent checks those that have no flag."""
    name, value = key.removeprefix("agent."), decoded(key, value)
    return checked_value(name, value) if name in KEYS and value is not None else value


def short(key: str) -> str:
    return key.removeprefix("agent.")


def describe(key: str, value: Any) -> str:
    hidden = hide(value, name=key.rpartition(".")[2])
    return f"{short(key)}={hidden if isinstance(hidden, str) else repr(hidden).replace(', ', ',')}"


def table(name: str, fields: Any) -> Mapping[str, Any]:
    if not (isinstance(fields, Mapping) and all(isinstance(key, str) for key in fields)):
        raise ValueError(f"{name} is {hide(fields)!r}; make it a table, under a line [{name}].")
    return fields


def _read_top(fields: Mapping[str, Any]) -> tuple[dict[str, Any], Layer, dict[str, Layer]]:
    fields = with_underscores(fields)
    whole = {name: fields.pop(name) for name in _OF_THE_WHOLE if name in fields}
    if "seed" in whole and "seeds" in whole:
        raise ValueError("Both seed and seeds are given; keep one of them.")
    if "seed" in whole or "seeds" in whole:
        whole["seeds"] = read_seeds([whole.pop("seed")] if "seed" in whole else whole["seeds"])
    whole |= {k: TUNE[k].check(k, whole[k]) for k in whole.keys() & TUNE.keys() - {"seeds"}}
    tables = table("variants", whole.pop("variants", {}))
    if not all(name.strip() for name in tables):
        raise ValueError("A variant has no name; give it one, as in [variants.wide].")
    variants = {name: Layer.read(x, f"variants.{name}") for name, x in tables.items()}
    return whole, Layer.read(fields), variants


def _read_varied(fields: Any) -> dict[str, list[Any]]:
    varied = {}
    for key, values in by_key("vary", fields):
        if not (isinstance(values, list | tuple) and values):
            raise ValueError(f"vary has {describe(key, values)}; give a list of values to try.")
        varied[key] = [checked_setting(key, value) for value in values]
        if len({describe(key, value) for value in varied[key]}) < len(values):
            raise ValueError(
                f"vary has a value of {short(key)} twice, or values that differ only in a "
                "credential. Give each once."
            )
    return varied


def _names(axis: str, value: Any) -> list[str]:
    listed = value.split(",") if isinstance(value, str) else value
    if not isinstance(listed, list | tuple):
        raise ValueError(f"{axis} is {value!r}; give a name, or a list of names.")
    names = [x.strip() if isinstance(x, str) else x for x in listed]
    names = [checked_value(axis, name) for name in names if name != ""]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{axis} is {value!r}; name one or more, each once.")
    return names


def _without(settings: dict[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
