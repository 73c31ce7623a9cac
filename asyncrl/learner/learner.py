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
from asyncrl.callbacks import Callback, History
from asyncrl.checks import whole_number
from asyncrl.config.options import RUNNING, checked_value, did_you_mean
from asyncrl.config.settings import documents
from asyncrl.learner.compiled_policy import has_policy
from asyncrl.learner.experiment import Experiment
from asyncrl.learner.export import Export, checked_path
from asyncrl.learner.policy_file import write_policy
from asyncrl.learner.predictor import Predictor
from asyncrl.storage.folders import PathLike
from asyncrl.storage.saved_agent import MANIFEST


class Learner:
    """An agent with a network that suits its env, and the run that trains it.

    Example:
        learner = Learner("a3c", "CartPole-v1")
        learner.learn(100_000)
        action = learner.predict(obs)

    Args:
        algorithm: One of `presets.ALGORITHMS`, or your subclass of an agent.
        env: A Gymnasium id, an Atari game, "module:factory", a function that makes an env, or an
            env, of which each worker gets copies.
        outdir: The run's folder. None: a temporary one, which goes when the learner does,
            unless `learn` is cut short.
        env_args: Keywords for making the env.
        max_episode_len: None: the env's own time limit, or else 10,000 steps.
        settings: For `presets.make_agent`, such as `lr`, `model` or `encoder`; and a `preset`.
            Code may be given as "module:name".
    """

    _outdir: Path | None
    _removal: "weakref.finalize[Any, Any] | None" = None  # Of a temporary folder.

    def __init__(
        self,
        algorithm: str | type,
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
        own = {"seed": seed, "max_episode_len": max_episode_len}
        config = {name: checked_value(name, x) for name, x in own.items() if x is not None}
        is_class = isinstance(algorithm, type)
        config["algorithm"] = algorithm if is_class else checked_value("algorithm", algorithm)
        config |= {"env_args": dict(env_args or {}), "agent": settings}
        self._adopt(Experiment(config, env), outdir)

    @property
    def agent(self) -> Any:
        """The agent itself."""
        return self._experiment.agent

    @property
    def steps(self) -> int:
        """How many it has trained for."""
        return self._experiment.steps

    @property
    def outdir(self) -> Path:
        """The run's folder."""
        if self._outdir is None:
            self._outdir = Path(tempfile.mkdtemp(prefix="asyncrl-"))
            self._removal = weakref.finalize(self, _remove, self._outdir, os.getpid())
        return self._outdir

    @documents(RUNNING)
    def learn(
        self,
        steps: int,
        callbacks: Sequence[Callback] | None = (),
        *,
        hooks: Sequence[Callable[[Any, Any, int], None] | str] = (),
        verbose: bool = True,
        **settings: Any,
    ) -> History:
        """Train for this many more steps. A later call goes on from the run's last save.

        The keywords are the flags of `asyncrl train`. One that is None stays as in the last call.

        Args:
            hooks: Called in the workers as (env, agent, step). The run keeps those that are
                given by name, as "module:name", until others are.
            verbose: Show progress, if logging is not set up.
        """
        for name in settings.keys() - RUNNING.keys():
            advice = did_you_mean(name, RUNNING, f"It takes {', '.join(RUNNING)}.")
            raise TypeError(f"learn has no keyword {name}. {advice}")
        options = {name: checked_value(name, x) for name, x in settings.items() if x is not None}
        hooks = [hooks] if isinstance(hooks, str) or callable(hooks) else hooks
        if named := [hook for hook in hooks if isinstance(hook, str)]:
            options["hook"], hooks = named, [hook for hook in hooks if hook not in named]
        experiment, history = self._experiment, History()
        if experiment.folder:  # Another learner, or the command, may have taken it further.
            experiment.go_on_with(experiment.folder)
        options["steps"] = self.steps + whole_number("steps", steps)
        listed = (callbacks or []) if isinstance(callbacks, Sequence | None) else [callbacks]
        try:
            with showing_progress() if verbose else contextlib.nullcontext():
                experiment.train(self.outdir, options, [history, *listed], hooks)
        except BaseException:
            if self._removal and experiment.folder:  # The log has named its last save.
                self._removal.detach()
            raise
        finally:
            self._predictor = Predictor(self.agent, *experiment.spaces)  # It may be a new agent.
        return history

    def predict(
        self,
        obs: Any,
        deterministic: bool | None = None,
        *,
        action_mask: Any = None,
        episode_start: Any = False,
    ) -> Any:
        """The action for an observation, or an array of them for a batch.

        Args:
            deterministic: Take the likeliest action, or draw one. None: as in evaluation. A
                Q-learner always takes its best.
            action_mask: Which actions are legal: one mask, or one for each row.
            episode_start: For an agent with memory: forget, in all rows or in some.
        """
        if deterministic is None:
            deterministic = self._is_deterministic()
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
        with self._experiment.make_env(test=True) as env:
            return experiments.eval_performance(env, self.agent, None, episodes)

    def save(self, path: PathLike) -> None:
        """Write the weights, the settings and the spaces to one safetensors file."""
        write_policy(Path(path).expanduser().absolute(), self._experiment.to_policy())

    @classmethod
    def load(
        cls,
        path: PathLike,
        env: Any = None,
        *,
        outdir: PathLike | None = None,
        env_args: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Self:
        """Read a policy file, which needs no env. Or take the best weights of a run's folder.

        `learn` then goes on with that run, or starts a new one in `outdir` from these weights.

        Args:
            env: For `learn` and `evaluate`. None: the one that the settings name. If that is
                code which you have never named yourself, it is refused until you name it here.
            env_args: Those of the env's arguments that are credentials, which are never saved.
            settings: Changes to the agent's. To go on with a run, give again any that were objects.
        """
        learner, source = cls.__new__(cls), Path(path).expanduser()
        experiment = Experiment.load(source, env, settings, env_args)
        if outdir is None and source.is_dir() and not (source / MANIFEST).exists():  # Not one save.
            experiment.go_on_with(outdir := source)
        learner._adopt(experiment, outdir)
        return learner

    def export(
        self,
        path: PathLike | None = None,
        *,
        deterministic: bool | None = None,
        action_mask: bool | None = None,
    ) -> Any:
        """A `torch.export.ExportedProgram`, from a batch of the env's observations to actions.

        With memory it takes a `state`, zeros at first, and returns the next one too.

        Args:
            path: An .onnx or .pt2 file to write it to, once it is checked against `predict`.
            deterministic: Take the likeliest action, or draw one. None: as `predict` does or,
                without a `path`, the likeliest.
            action_mask: Whether it takes an input of that name. None: if it trained with masks
                that its observations do not hold.
        """
        file = None if path is None else checked_path(path)
        if deterministic is None:
            deterministic = self._is_deterministic() or not file
            if not file and not self._is_deterministic() and has_policy(self.agent):
                logging.getLogger(__name__).warning(
                    "This policy draws its actions in evaluation, and its likeliest, which are "
                    "exported, may score far less. To export its draws, pass deterministic=False."
                )
        export = Export(self.agent, *self._experiment.spaces, deterministic, action_mask)
        if file:
            export.write(file)
        return export.program

    def _is_deterministic(self) -> bool:
        """Format 1 was written when predict always took the likeliest."""
        return self.agent.deterministic or self._experiment.is_format_1

    def _adopt(self, experiment: Experiment, outdir: PathLike | None) -> None:
        self._experiment = experiment
        self._predictor = Predictor(experiment.agent, *experiment.spaces)
        self._outdir = None if outdir is None else Path(outdir).expanduser().absolute()
        vars(self)["load"] = _refuse_to_load_in_place


def _refuse_to_load_in_place(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("load makes a new learner; write learner = Learner.load(path).")


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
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
