"""What `tune` searches: a range or a list of values for each setting."""

import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

from asyncrl.checks import real_number
from asyncrl.config.algorithms import RECIPES
from asyncrl.config.options import KEYS
from asyncrl.config.settings import ANY
from asyncrl.credentials import secrets_in
from asyncrl.named import find_named
from asyncrl.presets.algorithms import algorithm_of, declarations
from asyncrl.study.plan import by_key, checked_setting, describe, short
from asyncrl.typed import convert, kinds_of, read_value

_COMMON = {
    "lr": "3e-5..1e-2",
    "gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
    "hidden_sizes": [[64], [64, 64], [128, 128], [256, 256]],
}
_POLICY = {"t_max": [8, 16, 32, 64, 128], "beta": "1e-4..0.2"}
_LAMBDAS = [0.0, 0.5, 0.8, 0.9, 0.95, 1.0]
_Q = {"target_update_interval": "50..5000", "final_exploration_steps": "1000..200000"}
# By algorithm, or else by family. `tune` leaves out what a run would have no use for.
_USUAL: dict[str, dict[str, Any]] = {
    "a3c": _POLICY | {"gae_lambda": _LAMBDAS},
    "impala": _POLICY | {"trace_lambda": _LAMBDAS},
    "ppo": {"lambd": _LAMBDAS[2:], "entropy_coef": [0.0, 0.003, 0.01, 0.03], "epochs": [4, 10, 20]}
    | {"update_interval": [256, 512, 1024, 2048, 4096], "clip_eps": [0.1, 0.2, 0.3]},
    "ACER": _POLICY | {"n_times_replay": [1, 2, 4, 8]},
    "Q-learning": _Q | {"t_max": [2, 5, 10, 20]},
    "DQN": _Q | {"minibatch_size": [32, 64, 128], "num_steps": [1, 3, 5]},
}
_LEAST_RATIO_FOR_LOG = 10


class Choice(NamedTuple):
    values: list[Any]

    def distribution(self, optuna: Any) -> Any:
        """Of indices, since Optuna takes no list as a value."""
        return optuna.distributions.CategoricalDistribution(range(len(self.values)))

    def value_of(self, drawn: Any) -> Any:
        return self.values[drawn]

    def drawn_for(self, value: Any) -> Any:
        return self.values.index(value) if value in self.values else None


class Range(NamedTuple):
    low: float
    high: float
    log: bool
    is_whole: bool

    @property
    def values(self) -> list[Any]:
        """Those to check beforehand."""
        return [self.value_of(self.low), self.value_of(self.high)]

    def distribution(self, optuna: Any) -> Any:
        if self.is_whole:
            return optuna.distributions.IntDistribution(*self.values, log=self.log)
        return optuna.distributions.FloatDistribution(self.low, self.high, log=self.log)

    def value_of(self, drawn: Any) -> Any:
        """Three digits are as many as a search can tell apart, and people can read them."""
        if self.is_whole:
            return int(drawn)
        is_narrow = self.high - self.low < abs(drawn) / 10
        return min(max(float(f"{drawn:.{6 if is_narrow else 3}g}"), self.low), self.high)

    def drawn_for(self, value: Any) -> Any:
        fits = type(value) is (int if self.is_whole else float) and self.low <= value <= self.high
        return value if fits else None


Space = dict[str, Choice | Range]


def usual_space(algorithm: str) -> Space:
    name = algorithm_of(_found(algorithm))
    fields = _COMMON | _USUAL.get(name, _USUAL.get(RECIPES[name].family, {}))
    return read_space(fields, algorithm)


def read_space(fields: Any, algorithm: str) -> Space:
    """Each is a list, "LOW..HIGH", or a table of low, high and log."""
    kinds, space = kinds_of(*declarations(_found(algorithm))), Space()
    for key, given in by_key("space", fields):
        if secrets_in(given, key.rpartition(".")[2]):
            raise ValueError(f"space has a credential in {short(key)}; set that, do not search it.")
        given = given[0] if isinstance(given, list) and len(given) == 1 else given
        if isinstance(given, str) and ".." in given:
            given = dict(zip(("low", "high"), map(read_value, given.split("..", 1)), strict=True))
        if isinstance(given, list | tuple) and len(given) > 1:
            space[key] = Choice([checked_setting(key, value) for value in given])
        elif isinstance(given, Mapping) and given.keys() - {"log"} == {"low", "high"}:
            kind = KEYS[short(key)].kind if short(key) in KEYS else kinds.get(short(key))
            space[key] = _read_range(short(key), given, {kind, *typing.get_args(kind)})
        else:
            raise ValueError(
                f"space has {describe(key, given)}; give two or more values, or a range such as "
                "1e-4..1e-2."
            )
    return space


def _read_range(name: str, given: Mapping[str, Any], kinds: set[Any]) -> Range:
    low, high = (real_number(f"The {x} end of {name}", given[x], ANY) for x in ("low", "high"))
    log = convert("log", given.get("log", 0 < low * _LEAST_RATIO_FOR_LOG <= high), bool)
    looks_whole = type(given["low"]) is type(given["high"]) is int
    is_whole = float not in kinds and (int in kinds or looks_whole)
    if low >= high or (log and low <= 0) or (is_whole and (low % 1 or high % 1)):
        raise ValueError(
            f"The range of {name} is {low:g}..{high:g}; it must rise, be above 0 for a log scale, "
            "and have whole ends for a count."
        )
    return Range(low, high, log, is_whole)


def _found(algorithm: str) -> Any:
    return find_named(algorithm) if ":" in algorithm else algorithm
