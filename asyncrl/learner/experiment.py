"""An agent, its env and the settings that describe both: what a `Learner` and the command share."""

import contextlib
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from asyncrl import trust
from asyncrl.callbacks import Callback, Run
from asyncrl.config.options import checked_value
from asyncrl.config.toml_file import RUN_FILE, Config, encode_config
from asyncrl.credentials import HIDDEN
from asyncrl.errors import MisfitError
from asyncrl.experiments.store.run_folder import holds_run
from asyncrl.learner import own_code, training
from asyncrl.learner.envs import EnvMaker
from asyncrl.learner.migration import upgraded
from asyncrl.learner.policy_file import PolicyFile, Spaces, read_policy
from asyncrl.learner.stored_settings import find_run, gathered, plain, with_credentials
from asyncrl.normalized import gathers_statistics
from asyncrl.observations import numeric_part
from asyncrl.presets import recipes
from asyncrl.presets.algorithms import algorithm_of
from asyncrl.presets.papers import gym_dqn_env
from asyncrl.presets.sizes import limited_to
from asyncrl.storage.folders import replace_files
from asyncrl.storage.saved_agent import (
    find_saved_agent,
    numbered_saves,
    read_manifest,
    read_weights,
    was_deterministic,
)
from asyncrl.utils import set_random_seed
from asyncrl.vector_envs import as_single

_logger = logging.getLogger(__name__)
_ONLY_FOR_TRAINING = ("demonstrations", "imitation", "gpu")
_IN_THE_WEIGHTS = ("c51", "centre_input", "input_scale")


class Source(NamedTuple):
    """The file or folder that settings came from, and any weights that go with them."""

    path: Path
    weights: dict[str, Any] | None = None
    policy: PolicyFile | None = None


class Experiment:
    """Builds the agent from settings that a user typed, or that a run or a policy file holds.

    Args:
        env: As the user gave it. None: the one that the settings name.
        source: Without one, the user has typed the settings.
        changes: To the agent's settings, and under "hook" the names of hooks.
        to_train: If not, what only training needs is left until then.

    Attributes:
        folder: The run's, once there is a run.
    """

    def __init__(
        self,
        config: Config,
        env: Any = None,
        source: Source | None = None,
        changes: Mapping[str, Any] | None = None,
        to_train: bool = True,
    ) -> None:
        self.config, self._env, self._source = gathered(config), env, source
        self.is_format_1, self._changes = config.get("format") == 1, dict(changes or {})
        self._maker: EnvMaker | None = None
        self.folder: Path | None = None
        self.steps = 0
        self._find_code(to_train)
        if source and source.policy:
            if self._code.objects:  # It may draw constants that are not among its weights.
                set_random_seed(config.get("seed", 0))
            self.spaces, self.is_atari = source.policy.spaces, source.policy.is_atari
            self._set_up(self.spaces, to_train)
            return
        set_random_seed(config.get("seed", 0))
        maker, is_new = self._find_env(), not (source and source.path.is_dir())
        if is_new and maker.arguments:
            self.config["env_args"] = maker.convert_arguments()
        with as_single(maker()) as first:
            self.spaces = Spaces(numeric_part(first.observation_space), first.action_space)
            self.is_atari = maker.is_atari
            if is_new and gathers_statistics(first):  # The model keeps them, so they are saved.
                self.config["agent"].setdefault("normalize", True)
            self._set_up(first, to_train)
        self._adopt_env(maker)

    @classmethod
    def load(
        cls,
        path: Path,
        env: Any = None,
        changes: Mapping[str, Any] | None = None,
        env_args: Mapping[str, Any] | None = None,
    ) -> Self:
        """From a policy file, a save, or the best weights of a run."""
        if not path.is_dir():
            policy = read_policy(path)
            source = Source(path, policy.weights, policy)
            config = with_credentials(policy.config, env_args or {})
            loaded = cls(config, env, source, changes, to_train=False)
            loaded.take_weights(policy.weights, path)
            loaded.agent.found_deterministic = policy.deterministic
            loaded.agent.metadata.update(policy.metadata)
            return loaded
        folder, config = find_run(path)
        if folder == path and not (numbered_saves(folder) or any(folder.glob("**/model.*"))):
            raise ValueError(f"The run in {folder} has no save yet; wait for one, or resume it.")
        save, config = find_saved_agent(path), with_credentials(config, env_args or {})
        loaded = cls(config, env, Source(folder, read_weights(save)), changes, to_train=False)
        rate = loaded.agent.optimizer.defaults["lr"]
        try:
            loaded.take_save(save)
        except MisfitError as error:
            if env is None:
                raise
            raise MisfitError(
                f"The run in {folder} does not fit an env with {loaded.spaces[0]} and "
                f"{loaded.spaces[1]}. Name one with the spaces that it learned on."
            ) from error
        loaded.agent.optimizer.param_groups[0]["lr"] = rate  # A schedule may have ended at 0.
        return loaded

    def to_policy(self) -> PolicyFile:
        config, agent = plain(self.config), self.agent
        kept = {k: x for k, x in config["agent"].items() if k not in _ONLY_FOR_TRAINING}
        names = ("algorithm", "env", "env_args", "hidden_env_args", "max_episode_len", "seed")
        objects = [name for name in config.get("python_only", ()) if name in own_code.OF_THE_AGENT]
        config = {name: config[name] for name in (*names, "code_paths") if name in config}
        config |= {"agent": kept} | ({"python_only": objects} if objects else {})
        state = agent.model.state_dict(), agent.found_deterministic, agent.metadata
        return PolicyFile(config, self.spaces, self.is_atari, *state)

    @property
    def make_env(self) -> EnvMaker:
        """A policy file first meets its env here."""
        if self._maker is None:
            maker = self._find_env()
            with maker(test=True) as env:
                self.spaces.require_fit(env)
            self._adopt_env(maker)
        assert self._maker is not None
        return self._maker

    def take_save(self, save: Path) -> None:
        """A program's optimizer may be one that no setting describes, and playing needs none."""
        if "optimizer" not in self.config["python_only"]:
            self.agent.load(save)
            return
        self.take_weights(read_weights(save), save)
        self.agent.found_deterministic = was_deterministic(manifest := read_manifest(save))
        self.agent.metadata.update(manifest["metadata"])

    def take_weights(self, weights: Mapping[str, Any], source: Path) -> None:
        try:
            for name in ("model", *self.agent.model_copies):
                getattr(self.agent, name).load_state_dict(weights)
            self.agent.forget_rollout()
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:200]
            raise ValueError(
                f"{source} does not fit this agent: {cause}. Use its algorithm, env and layers."
            ) from None

    def go_on_with(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.steps = next((step for step, _ in numbered_saves(folder)), 0)

    def train(
        self,
        outdir: Path,
        options: Config,
        callbacks: Sequence[Callback] = (),
        hooks: Sequence[Any] = (),
        resume_command: str | None = None,
    ) -> None:
        """`options` are the user's changes to how it runs."""
        maker, load = self.make_env, f"Learner.load({str(outdir)!r})"
        if self.folder and (lacking := self.config.get("python_only")):
            raise own_code.lacking(lacking)
        if not self.folder and holds_run(outdir):
            raise ValueError(
                f"{outdir} already holds a run. Go on with {load}, or choose another outdir."
            )
        config = training.moved(self.config, options)
        config = training.completed(config, maker, is_batched=self.agent.batched_envs(2) > 1)
        for name in ("ray", "mirror"):
            if self._source and name not in options:
                trust.require_trusted_address(self._source.path, name, config.get(name))
            trust.trust_address(name, config.get(name))
        hooks = [*self._code.find_hooks(config.get("hook", ()), "hook" in options), *hooks]
        config |= {"code_paths": self._code.folders} if config.get("hook") else {}
        if not self._is_whole:
            weights = self.agent.model.state_dict()
            self._build(self.spaces, to_train=True)
            self.take_weights(weights, outdir)
        if config.get("ray", training.OFF) != training.OFF:
            recipes.suit_to_cluster(self.agent, config["agent"])
        set_random_seed(config.get("seed", 0))
        self.agent.overridden, self._changes = frozenset(self._changes), {}
        training.train(
            config,
            maker,
            [*self._built.make_hooks(config["steps"]), *hooks],
            agent=self.agent,
            outdir=outdir,
            callbacks=[_Bookkeeper(self, config), *callbacks],
            resume=self.folder is not None,
            resume_command=resume_command or f"call learn again, on this learner or on {load}",
        )

    def _find_code(self, to_train: bool) -> None:
        config, changes = self.config, self._changes
        if isinstance(algorithm := config["algorithm"], type) or ":" in algorithm:
            config["agent"]["agent_class"] = algorithm
        changes |= {"hook": checked_value("hook", changes["hook"])} if "hook" in changes else {}
        lacking = set(config.get("python_only", ())) - {"env", "env_args", *changes}
        lacking -= {"model"} if "encoder" in changes else set()
        if needed := lacking & set(own_code.OF_THE_AGENT):
            raise own_code.lacking(needed)
        config["python_only"] = sorted(lacking)
        source = self._source.path if self._source else None
        try:
            self._code = own_code.OwnCode(config, changes, source, with_hooks=to_train)
        except trust.UntrustedError as error:
            raise self._with_the_env(error) from None
        config |= {"hook": changes.pop("hook")} if "hook" in changes else {}
        config |= {"code_paths": self._code.folders} if self._code.objects else {}
        self._algorithm = self._code.objects.get("agent_class") or config["algorithm"]
        config["algorithm"] = algorithm_of(self._algorithm)

    def _with_the_env(self, error: trust.UntrustedError) -> trust.UntrustedError:
        """So that one command names all that is new."""
        try:
            self._find_env()
        except ValueError as other:
            if isinstance(other, trust.UntrustedError):
                return trust.UntrustedError(
                    f"{other.wish} {error.wish}", *other.named, *error.named
                )
        return error

    def _set_up(self, env: Any, to_train: bool) -> None:
        config = self.config = upgraded(self.config, self.spaces, self.is_atari)
        algorithm, stored = config["algorithm"], config["agent"]
        if self.is_atari:
            stored = recipes.with_preset(algorithm, stored, is_new=self._source is None)
        if "hidden_sizes" in self._changes:
            stored.pop("hidden_size", None)
        is_repeat = self._source and self._source.path.suffix == ".toml"
        if is_repeat and self._changes.keys() & {"model", "encoder"} - stored.keys():
            stored = {k: x for k, x in stored.items() if k not in ("hidden_size", "hidden_sizes")}
        settings = recipes.checked_settings(self._algorithm, self.is_atari, stored | self._changes)
        has_weights = self._source and self._source.weights
        for name in self._changes.keys() & _IN_THE_WEIGHTS if has_weights else ():
            if plain({"agent": settings})["agent"][name] != stored.get(name):
                raise ValueError(f"{name} is part of the saved weights; leave it out.")
        is_on_ray = config.get("ray", training.OFF) != training.OFF
        if algorithm == "dqn" and is_on_ray and "replay_buffer" not in settings:
            settings.setdefault("prioritized", True)  # As Ape-X is.
        if isinstance(shown := settings.get("demonstrations"), str | os.PathLike):
            settings["demonstrations"] = str(Path(shown).expanduser().absolute())
        config["agent"] = settings
        self._build(env, to_train)

    def _build(self, env: Any, to_train: bool) -> None:
        whole, source = self.config["agent"], self._source
        settings = {k: x for k, x in whole.items() if to_train or k not in _ONLY_FOR_TRAINING}
        self._is_whole = len(settings) == len(whole)
        with contextlib.ExitStack() as limits:
            if source and source.weights is not None:
                limits.enter_context(limited_to(source.path, source.weights, self.spaces))
            settings |= self._code.objects
            self._built = recipes.build(self._algorithm, env, self.is_atari, settings)
        self.agent = self._built.agent
        spec = self.agent.network_spec
        for name in [x for x in ("hidden_sizes", "hidden_size") if spec.get(x) is not None][:1]:
            whole[name] = spec[name]  # In case a default changes.

    def _find_env(self) -> EnvMaker:
        """The env that was passed, or else the one that the settings name. Imports nothing."""
        config, env = self.config, self._env
        if env is None and "env" not in config:
            raise ValueError(
                "The run had its env from a program, so it has no name for it. Pass it to "
                "Learner.load, or name it with --env."
            )
        is_stored = "env" in config and (env is None or env == config["env"])
        if "env" in config and not is_stored:
            config.pop("env_args", None)
            config.pop("hidden_env_args", None)
        for name in config.get("hidden_env_args", ()):
            raise ValueError(
                f"The env's {name} is a credential, so it was not saved. Give it again: "
                f"--env-arg {name}={HIDDEN} in a command, or env_args to Learner.load."
            )
        arguments = config.get("env_args", {})
        folder = config.get("env_path") if is_stored else None
        if self._source and env is None:
            folder = trust.require_trusted_env(self._source.path, config["env"], arguments, folder)
        elif self._source and is_stored and not trust.is_trusted_env(env, arguments, folder):
            folder = None  # The user has named a module, but the file would say which one.
        env = config["env"] if is_stored else env
        if self._source and arguments:
            _logger.info("Making %r%s.", env, trust.describe_arguments(arguments))
        maker = EnvMaker(env, arguments, config.get("max_episode_len"), folder)
        if (settings := config["agent"] | self._changes).get("preset") == "pfrl":
            factor = settings.get("reward_scale_factor")
            maker.wrap = functools.partial(gym_dqn_env, reward_scale_factor=factor)
        return maker

    def _adopt_env(self, maker: EnvMaker) -> None:
        self._maker = maker
        self.config |= {"env": maker.name or self._env, "env_path": maker.folder}
        if maker.name:
            trust.trust_env(maker.name, maker.arguments, maker.folder)


class _Bookkeeper(Callback):
    """Writes the settings only once the trainer has taken the folder for this run."""

    def __init__(self, experiment: Experiment, config: Config) -> None:
        self._experiment, self._config = experiment, config

    def on_run_start(self, run: Run) -> None:
        self._experiment.config, self._experiment.folder = self._config, Path(run.outdir)
        if "steps" in (flags := run.agent.metadata.get("flags", {})):
            flags["steps"] = self._config["steps"]  # An example's --resume goes by these.
        replace_files(Path(run.outdir), {RUN_FILE: encode_config(plain(self._config))})

    def on_run_end(self, run: Run) -> None:
        self._experiment.steps = run.step
