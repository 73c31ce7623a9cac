"""Export a policy: trace it, convert it, check it against `predict`, and write the file."""

import copy
import io
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from asyncrl.hybrid import choice_counts
from asyncrl.learner import onnx_file
from asyncrl.learner.compiled_policy import has_policy, one_thread
from asyncrl.learner.predictor import Predictor, require_usual_act
from asyncrl.learner.torch_policy import TorchPolicy
from asyncrl.masks import KEY, TRAINED_WITH
from asyncrl.observations import fields
from asyncrl.storage.folders import PathLike, check_writable, replace_files
from asyncrl.trees import leaves, map_leaves

_ROWS = 2  # Of the example. Torch would take a batch of one for a fixed size.
_CHECKED_BATCHES = (1, 13, 13, 13, 13)  # With memory, those of one size are steps of an episode.
_MOST_DIFFERING = 0.05  # Rounding can break a near tie either way.
_LARGEST_SAMPLE = 1e6  # Some envs write float32's limits for "unbounded".
_MEDIANS = dict.fromkeys(("rand", "rand_like", "uniform_"), 0.5)
_MEDIANS |= dict.fromkeys(("randn", "randn_like", "normal_"), 0.0)
Runner = Callable[[dict[str, Any]], list[Any]]  # From named arrays to the outputs' arrays.


def checked_path(path: PathLike) -> Path:
    """Raises if nothing could be exported there."""
    file = Path(path).expanduser().absolute()
    if file.suffix not in (".onnx", ".pt2") or file.is_dir():
        raise ValueError(f"Cannot export to {path}; name a file that ends in .onnx or .pt2.")
    check_writable(file.parent)
    if file.suffix == ".onnx":
        onnx_file.require_onnx()
    return file


class Export:
    """An agent's policy, traced.

    Args:
        with_mask: Whether it takes `action_mask`. None: if the agent trained with masks that
            its observations do not hold.

    Attributes:
        program: The `torch.export.ExportedProgram`.
        draws: Whether it draws its actions.
        reads_mask: Whether it keeps to a mask that the observation holds.
        inputs, outputs: An example of each, by its name in an ONNX file.
    """

    def __init__(
        self, agent: Any, observations: Any, actions: Any, deterministic: bool, with_mask: Any
    ) -> None:
        require_usual_act(agent, "An exported policy")
        self._agent, self._observations, self._actions = agent, observations, actions
        self.draws = has_policy(agent) and not deterministic
        self._takes_mask, self.reads_mask = self._find_mask(with_mask)
        policy = TorchPolicy(agent, actions, self.draws, self.reads_mask)
        self._state_shape = policy.memory and policy.memory.shape
        example = self._sample(_ROWS, np.random.default_rng(0))
        self.inputs, tensors = self._named(example), map_leaves(torch.from_numpy, example)
        batch = torch.export.Dim("batch", max=2**31)  # Torch 2.6 needs a limit.
        shapes, obs = map_leaves(lambda _: {0: batch}, tensors), tensors.pop("obs")
        with _NoNoise():
            results = leaves(policy(obs, **tensors))
        names = [*_names("action", actions), "next_state"]
        self.outputs = dict(zip(names, map(np.asarray, results), strict=False))
        try:
            self.program = torch.export.export(
                policy, (obs,), tensors, dynamic_shapes=shapes, strict=False
            )
        except RuntimeError as error:
            raise _cannot("torch.export cannot trace the model", error) from error

    def write(self, path: Path) -> None:
        """To a `checked_path`. An earlier file stays unless the new one is whole and right."""
        try:
            content, run = self._as_onnx() if path.suffix == ".onnx" else self._as_pt2()
        except Exception as error:  # The errors of onnxruntime share no other class.
            raise _cannot(f"The model cannot be made a {path.suffix} file", error) from error
        with one_thread(), _NoNoise():
            differing = self._compare(run)
        if differing > _MOST_DIFFERING:
            raise ValueError(
                f"The exported policy differs from predict in {differing:.0%} of its actions, so "
                f"{path} was not written. The model's forward must depend only on its input "
                "tensors, by torch's operations. Use save and predict for this one."
            )
        replace_files(path.parent, {path.name: content})

    def _find_mask(self, wanted: bool | None) -> tuple[bool, bool]:
        """Whether the mask is an input, and whether it is a field of the observation."""
        can_take = bool(choice_counts(self._actions))
        if wanted and not can_take:
            raise ValueError(
                f"Only Discrete and MultiDiscrete actions take a mask, not {self._actions}."
            )
        if wanted or not (can_take and self._agent.metadata.get(TRAINED_WITH)):
            return bool(wanted), False
        if (KEY,) in dict(fields(self._observations)):
            return False, True
        if wanted is not None:
            raise ValueError(
                "The agent trained with action masks, so it never learned to avoid illegal "
                "actions. Export it with action_mask=True, or --action-mask."
            )
        return True, False

    def _sample(self, rows: int, rng: np.random.Generator) -> dict[str, Any]:
        """The program's arguments, for the first step of so many episodes."""
        inputs = {"obs": _sample_batch(self._observations, rows, rng)}
        if self._state_shape:
            inputs["state"] = np.zeros((rows, *self._state_shape), np.float32)
        if self._takes_mask or self.reads_mask:
            scores = [rng.random((rows, n)) for n in choice_counts(self._actions)]
            mask = np.concatenate([x >= np.median(x, 1, keepdims=True) for x in scores], axis=1)
            if self._takes_mask:
                inputs[KEY] = mask
            else:
                inputs["obs"][KEY].flat = mask
        return inputs

    def _named(self, inputs: dict[str, Any]) -> dict[str, Any]:
        names = _names("obs", self._observations)
        return dict(zip([*names, *list(inputs)[1:]], leaves(inputs), strict=True))

    def _as_onnx(self) -> tuple[bytes, Runner]:
        content = onnx_file.to_onnx(self.program, list(self.inputs), list(self.outputs))
        run = onnx_file.noiseless_runner(content)
        return content, lambda inputs: run(self._named(inputs))

    def _as_pt2(self) -> tuple[bytes, Runner]:
        torch.export.save(self.program, file := io.BytesIO())
        module = torch.export.load(io.BytesIO(file.getvalue())).module()

        def run(inputs: dict[str, Any]) -> list[Any]:
            tensors = map_leaves(torch.from_numpy, inputs)
            return [x.numpy() for x in leaves(module(tensors.pop("obs"), **tensors))]

        return file.getvalue(), run

    def _compare(self, run: Runner) -> float:
        """The share of rows that differ from `predict`'s, in the worst part of the action."""
        predictor = Predictor(self._agent, self._observations, self._actions, on_torch=True)
        rng, agreements = np.random.default_rng(1), []
        for rows, steps in itertools.groupby(_CHECKED_BATCHES):
            state: list[Any] = []
            for _ in steps:
                inputs = self._sample(rows, rng) | dict(zip(["state"], state, strict=False))
                outputs = run(inputs)
                mask = inputs["obs"][KEY] if self.reads_mask else inputs.get(KEY)
                wanted = leaves(predictor.predict(inputs["obs"], True, mask, False))
                agreements.append(np.hstack(list(map(_agreement, outputs, wanted))))
                state = outputs[len(wanted) :]
        return 1 - float(np.concatenate(agreements).mean(0).min())


class _NoNoise(TorchFunctionMode):
    """Fixes each random number at its median, which makes a draw the likeliest action."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        median = _MEDIANS.get(getattr(func, "__name__", "").partition(".")[0])
        return result if median is None else result.fill_(median)


def _names(whole: str, space: Any) -> list[str]:
    return [".".join(map(str, (whole, *path))) for path, _ in fields(space)]


def _agreement(got: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.bool_]:
    """[rows, numbers in a row]."""
    is_same = np.isclose(got, wanted, 1e-3, 1e-3) if wanted.dtype.kind == "f" else got == wanted
    return is_same.reshape(len(wanted), -1)


def _sample_batch(space: Any, rows: int, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _sample_batch(child, rows, rng) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_sample_batch(child, rows, rng) for child in space)
    space = copy.deepcopy(space)  # The env's own may have a seed.
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        space.bounded_below = space.low > -np.float32(_LARGEST_SAMPLE)
        space.bounded_above = space.high < np.float32(_LARGEST_SAMPLE)
    space.seed(int(rng.integers(2**31)))
    batch: NDArray[Any] = np.array([space.sample() for _ in range(rows)], space.dtype)
    return batch


def _cannot(finding: str, error: Exception) -> ValueError:
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0][:300]
    return ValueError(f"{finding}: {cause}\nChange that part of it, or use save and predict.")
