"""The class itself."""

import contextlib
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from asyncrl import experiments
from asyncrl.callbacks import Callback, History, Run
from asyncrl.checks import whole_number
from asyncrl.config.options import AGENT, CHECKS, DQN, RUNNING
from asyncrl.config.toml_file import RUN_FILE, Config, encode_config
from asyncrl.errors import MisfitError
from asyncrl.experiments.store.run_folder import holds_run
from asyncrl.learner import recipes, training
from asyncrl.learner.envs import EnvMaker
from asyncrl.learner.export import export_policy
from asyncrl.learner.policy_file import PolicyFile, Spaces, read_policy, write_policy
from asyncrl.learner.predictor import Predictor
from asyncrl.learner.stored_settings import find_run, plain, with_settings
from asyncrl.normalized import gathers_statistics
from asyncrl.observations import numeric_part
from asyncrl.storage.folders import PathLike, replace_files
from asyncrl.storage.saved_agent import numbered_saves
from asyncrl.utils import set_random_seed

_ONLY_FOR_TRAINING = ("demonstrations", "imitation", "gpu")
_NETWORK = ("hidden_sizes", "hidden_size")  # Recorded, in case a default changes.


class Learner:
    """An agent with a network that suits its env, and the run that trains it.

    Example:
        learner = Learner("a3c", "CartPole-v1")
        learner.learn(100_000)
        action = learner.predict(obs)

    Args:
        algorithm: One of `presets.ALGORITHMS`.
        env: A Gymnasium id, an Atari game, "module:factory", a function that makes an env, or an
            env, of which each worker gets copies.
        outdir: The run's folder. None: a temporary one, which goes when the learner does.
        env_args: Keywords for making the env.
        max_episode_len: None: the env's own time limit, or else 10,000 steps.
        settings: For `presets.make_agent`, such as `lr`, `hidden_sizes` or `gamma`.

    Attributes:
        agent: The agent itself.
        steps: How many it has trained for.
    """

    _outdir: Path | None
    _maker: EnvMaker | None

    def __init__(
        self,
        algorithm: str,
        env: Any,
        *,
        outdir: PathLike | None = None,
        seed: int = 0,
        env_args: Mapping[str, Any] | None = None,
        max_episode_len: int | None = None,
        **settings: Any,
    ) -> None:
        for name in settings.keys() & {"steps", *RUNNING}:
            raise ValueError(f"{name} is for training; pass it to learn.")
        own = {"algorithm": algorithm, "seed": seed, "max_episode_len": max_episode_len}
        config = {name: CHECKS[name](name, x) for name, x in own.items() if x is not None}
        self._set_up(config | {"env_args": dict(env_args or {}), "agent": settings}, env, outdir)

    def learn(
        self,
        steps: int,
        callbacks: Sequence[Callback] | None = (),
        *,
        hooks: Sequence[Callable[[Any, Any, int], None]] = (),
        workers: int | None = None,
        envs_per_worker: int | None = None,
        ray: str | None = None,
        mode: str | None = None,
        eval_interval: int | None = None,
        eval_seconds: float | None = None,
        eval_episodes: int | None = None,
        checkpoint_seconds: float | None = None,
        max_restarts: int | None = None,
        tensorboard: bool | None = None,
        verbose: bool = True,
    ) -> History:
        """Train for this many more steps. A later call goes on from the run's last save.

        The keywords are the flags of `asyncrl train`. One that is None stays as in the last call.

        Args:
            hooks: Called in the workers as (env, agent, step).
            verbose: Show progress, if logging is not set up.
        """
        given = {name: x for name, x in locals().items() if name in RUNNING and x is not None}
        options = {name: CHECKS[name](name, value) for name, value in given.items()}
        if self._has_run:  # Another learner, or the command, may have taken it further.
            self._go_on_with(self.outdir)
        options["steps"] = self.steps + whole_number("steps", steps)
        with _showing_progress() if verbose else contextlib.nullcontext():
            return self._train(options, callbacks or (), hooks)

    def predict(
        self,
        obs: Any,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        episode_start: Any = False,
    ) -> Any:
        """The action for an observation, or an array of them for a batch.

        Args:
            deterministic: Take the likeliest action. A Q-learner always takes its best.
            action_mask: Which actions are legal: one mask, or one for each row.
            episode_start: For an agent with memory: forget, in all rows or in some.
        """
        return self._predictor.predict(obs, deterministic, action_mask, episode_start)

    def action_probability(
        self, obs: Any, actions: Any = None, *, action_mask: Any = None, episode_start: Any = False
    ) -> Any:
        """The probability of each action, or of the `actions` given. For a Box, their density.

        A Q-learner's best action has 1. A memory is read and not moved on, so call this first.
        """
        return self._predictor.probability(obs, actions, action_mask, episode_start)

    def evaluate(self, episodes: int = 20) -> dict[str, float]:
        """Play so many games. Returns what `experiments.eval_performance` does."""
        with self._require_env()(test=True) as env:
            return experiments.eval_performance(env, self.agent, None, episodes)

    def save(self, path: PathLike) -> None:
        """Write the weights, the settings and the spaces to one safetensors file."""
        config, agent = plain(self._config), self.agent
        kept = {k: x for k, x in config["agent"].items() if k not in _ONLY_FOR_TRAINING}
        names = ("algorithm", "env", "env_args", "max_episode_len", "seed")
        config = {name: config[name] for name in names if name in config} | {"agent": kept}
        policy = PolicyFile(config, self._spaces, self._is_atari, agent.model.state_dict())
        write_policy(Path(path).expanduser().absolute(), policy)

    @classmethod
    def load(
        cls, path: PathLike, env: Any = None, *, outdir: PathLike | None = None, **settings: Any
    ) -> Self:
        """Read a policy file, which needs no env. Or take the best weights of a run's folder.

        `learn` then goes on with that run, or starts a new one in `outdir` from these weights.

        Args:
            env: For `learn` and `evaluate`. None: the one that the settings name.
            settings: For the agent. To go on with a run, give again any that were objects.
        """
        learner, source = cls.__new__(cls), Path(path).expanduser()
        if source.is_dir():
            folder, config = find_run(source)
            if folder == source and not (numbered_saves(folder) or any(folder.glob("*/model.pt"))):
                raise ValueError(
                    f"The run in {folder} has no save yet; wait for one, or resume it."
                )
            learner._set_up(with_settings(config, settings), env, outdir, to_train=False)
            try:
                learner.agent.load(source)
            except MisfitError as error:
                if env is None:
                    raise
                raise MisfitError(
                    f"The run in {folder} does not fit an env with {learner._spaces[0]} and "
                    f"{learner._spaces[1]}. Name one with the spaces that it learned on."
                ) from error
            if outdir is None and folder == source:
                learner._go_on_with(folder)
        else:
            saved = read_policy(source)
            learner._set_up(with_settings(saved.config, settings), env, outdir, saved)
            learner._take_weights(saved.weights, source)
        return learner

    def export(self, *, action_mask: bool = False) -> Any:
        """A `torch.export.ExportedProgram`, from a batch of observations to their best actions.

        With `action_mask`, it takes a keyword of that name. With an LSTM it takes a `state`,
        [batch, 2, size] and zeros at first, and returns the actions and the next state.
        """
        return export_policy(self.agent, *self._spaces, action_mask)

    @property
    def outdir(self) -> Path:
        if self._outdir is None:
            self._outdir = Path(tempfile.mkdtemp(prefix="asyncrl-"))
            weakref.finalize(self, _remove, self._outdir, os.getpid())
        return self._outdir

    @classmethod
    def _from_config(cls, config: Config, outdir: Path) -> Self:
        learner = cls.__new__(cls)
        learner._set_up(config, None, outdir)
        return learner

    def _set_up(
        self,
        config: Config,
        env: Any,
        outdir: PathLike | None,
        saved: PolicyFile | None = None,
        to_train: bool = True,
    ) -> None:
        """Without `to_train`, what only training needs is left until `learn`."""
        flagged = {name: config[name] for name in (*AGENT, *DQN) if name in config}
        settings = flagged | config.get("agent", {})
        if config["algorithm"] == "dqn" and config.get("ray", training.OFF) != training.OFF:
            settings.setdefault("prioritized", True)  # As Ape-X is.
        if isinstance(shown := settings.get("demonstrations"), str | os.PathLike):
            settings["demonstrations"] = str(Path(shown).expanduser().absolute())
        self._config = {k: x for k, x in config.items() if k not in flagged} | {"agent": settings}
        self._env, self._maker = env, None
        vars(self)["load"] = _refuse_to_load_in_place
        self._outdir = None if outdir is None else Path(outdir).expanduser().absolute()
        self.steps, self._has_run = 0, False
        self._is_whole = to_train or not settings.keys() & _ONLY_FOR_TRAINING
        if not self._is_whole:
            settings = {k: x for k, x in settings.items() if k not in _ONLY_FOR_TRAINING}
        if saved is not None:
            self._spaces, self._is_atari = saved.spaces, saved.is_atari
            self._build(saved.spaces, settings)
            return
        set_random_seed(config.get("seed", 0))
        self._adopt_env(maker := self._find_env())
        with maker() as first:
            self._spaces = Spaces(numeric_part(first.observation_space), first.action_space)
            self._is_atari = maker.is_atari
            is_new = to_train and not (self._outdir and holds_run(self._outdir))
            if is_new and gathers_statistics(first):  # The model keeps them, so they are saved.
                settings.setdefault("normalize", True)
            self._build(first, settings)

    def _build(self, env: Any, settings: Mapping[str, Any]) -> None:
        algorithm = self._config["algorithm"]
        self.agent, self._fast = recipes.build(algorithm, env, self._is_atari, settings)
        self._predictor = Predictor(self.agent, *self._spaces)
        spec = self.agent._network_spec
        self._config["agent"] |= {name: spec[name] for name in _NETWORK if name in spec}

    def _require_env(self) -> EnvMaker:
        """A learner from a policy file first meets its env here."""
        if self._maker is None:
            maker = self._find_env()
            with maker(test=True) as env:
                self._spaces.require_fit(env)
            self._adopt_env(maker)
        assert self._maker is not None
        return self._maker

    def _find_env(self) -> EnvMaker:
        """The env that was passed, or else the one that the settings name."""
        config = self._config
        if self._env is None and "env" not in config:
            raise ValueError(
                "The env was given as an object, so it has no name. Pass it to Learner.load, "
                "or name it with --env."
            )
        is_own = self._env is None or self._env == config.get("env")
        if not is_own and "env" in config:
            config.pop("env_args", None)
        arguments = config.get("env_args"), config.get("max_episode_len")
        folder = config.get("env_path") if is_own else None
        return EnvMaker(config["env"] if is_own else self._env, *arguments, folder)

    def _adopt_env(self, maker: EnvMaker) -> None:
        self._maker = maker
        self._config |= {"env": maker.name or self._env, "env_path": maker.folder}

    def _take_weights(self, weights: Mapping[str, Any], source: Path) -> None:
        try:
            for name in ("model", *self.agent._model_copies):
                getattr(self.agent, name).load_state_dict(weights)
            self.agent._forget_rollout()
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:200]
            raise ValueError(
                f"{source} does not fit this agent: {cause}. Use its algorithm, env and layers."
            ) from None

    def _go_on_with(self, folder: Path) -> None:
        self._outdir, self._has_run = folder.absolute(), True
        self.steps = next((step for step, _ in numbered_saves(folder)), 0)

    def _train(
        self,
        options: Config,
        callbacks: Sequence[Callback],
        hooks: Sequence[Any] = (),
        resume_command: str | None = None,
    ) -> History:
        maker, history = self._require_env(), History()
        if self._has_run and (lacking := self._config.get("python_only")):
            raise ValueError(f"The run had its own {', '.join(lacking)}; pass that to load too.")
        load = f"Learner.load({str(self.outdir)!r})"
        if not self._has_run and holds_run(self.outdir):
            raise ValueError(
                f"{self.outdir} already holds a run. Go on with {load}, or choose another outdir."
            )
        if not self._is_whole:
            weights = self.agent.model.state_dict()
            self._build(self._spaces, self._config["agent"])
            self._take_weights(weights, self.outdir)
            self._is_whole = True
        config = training.completed(training.moved(self._config, options), self._is_atari)
        if config.get("ray", training.OFF) != training.OFF:
            recipes.suit_to_cluster(self.agent, config["agent"])
        if not isinstance(callbacks, Sequence):
            callbacks = [callbacks]
        set_random_seed(config.get("seed", 0))
        training.train(
            config,
            maker,
            [*(self._fast.make_hooks(config["steps"]) if self._fast else ()), *hooks],
            agent=self.agent,
            outdir=self.outdir,
            callbacks=[_Bookkeeper(self, config), history, *callbacks],
            resume=self._has_run,
            resume_command=resume_command or f"call learn again, on this learner or on {load}",
        )
        return history


class _Bookkeeper(Callback):
    """Writes the settings only once the trainer has taken the folder for this run."""

    def __init__(self, learner: Learner, config: Config) -> None:
        self._learner, self._config = learner, config

    def on_run_start(self, run: Run) -> None:
        learner = self._learner
        learner._config, learner._has_run = self._config, True
        replace_files(Path(run.outdir), {RUN_FILE: encode_config(plain(self._config))})

    def on_run_end(self, run: Run) -> None:
        self._learner.steps = run.step


def _refuse_to_load_in_place(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("load makes a new learner; write learner = Learner.load(path).")


@contextlib.contextmanager
def _showing_progress() -> Iterator[None]:
    logger, handler = logging.getLogger("asyncrl"), logging.StreamHandler()
    with contextlib.ExitStack() as restore:
        if not logger.hasHandlers():
            restore.callback(logger.setLevel, logger.level)
            restore.callback(logger.removeHandler, handler)
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
        yield


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked worker.
        shutil.rmtree(folder, ignore_errors=True)
