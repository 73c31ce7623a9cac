"""An agent's actions and their probabilities, for one observation or for a batch."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Distribution

from asyncrl import hybrid, normalized
from asyncrl.agents import DQN
from asyncrl.agents.history import following
from asyncrl.episodes import action_converter
from asyncrl.learner.compiled_policy import CompiledPolicy, one_thread
from asyncrl.masks import (
    KEY,
    NEVER,
    TRAINED_WITH,
    Legal,
    from_mask,
    in_observation,
    legal_now,
    stacked,
)
from asyncrl.network.actions import greedy_action, restrict
from asyncrl.network.inputs import CPU, as_action_value, evaluate, evaluating, run_sequence, unbatch
from asyncrl.nn import RunningNormalization
from asyncrl.observations import observation_reader
from asyncrl.trees import map_leaves

_FEW = 16  # Torch is the quicker for more rows than this, unless each has a memory.


class Predictor:
    """With memory, each row of a batch is an episode of its own."""

    def __init__(self, agent: Any, observations: Any, actions: Any, on_torch: bool = False) -> None:
        self._agent, self._observations, self._actions = agent, observations, actions
        self._read, self._into_space = observation_reader(observations), action_converter(actions)
        is_plain = not on_torch and isinstance(actions, spaces.Discrete | spaces.Box)
        self._compiled = CompiledPolicy(agent) if is_plain else None
        self._is_hybrid = hybrid.is_hybrid(actions)
        self._has_choices = bool(hybrid.choice_counts(actions))
        self._has_own_act = has_own_act(agent)
        self._memories: list[Any] = []
        if any(isinstance(x, RunningNormalization) for x in agent.model.modules()):
            normalized.remember_raw_observations()

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self._agent, self._observations, self._actions, self._compiled is None
        return type(self), parts, {"_memories": self._memories}

    def predict(self, obs: Any, deterministic: bool, mask: Any, starts: Any) -> Any:
        rows, is_batch = self._rows(obs)
        masks, before = self._masks(mask, rows, is_batch), self._recall(starts, len(rows))
        is_stepwise, compiled = len(rows) <= _FEW or self._agent.recurrent, self._compiled
        if self._has_own_act:
            chosen, memories = self._ask_the_agent(rows, masks, deterministic), tuple(before)
        elif is_stepwise and compiled and compiled.is_usable(rows[0]):
            steps = map(compiled.act, rows, before, [deterministic] * len(rows), masks)
            chosen, memories = zip(*steps, strict=True)
        else:
            with one_thread() if is_stepwise else contextlib.nullcontext():
                policies, memories = self._policies(rows, masks, before)
                drawn = torch.cat([x.mode if deterministic else x.sample() for x in policies])
            chosen = tuple(x if x.ndim else x.item() for x in drawn.numpy())
        self._memories = list(memories)
        actions = list(map(self._into_space or int, chosen))
        if not is_batch:
            return actions[0]
        columns = _columns(self._actions, actions) if self._is_hybrid else [actions]
        return hybrid.assemble(self._actions, map(np.array, columns))

    def _ask_the_agent(self, rows: list[Any], masks: list[Legal], deterministic: bool) -> Any:
        agent, usual = self._agent, self._agent.act_deterministically
        if agent.recurrent:
            require_usual_act(agent, "With memory, predict")
        agent.act_deterministically = deterministic
        infos = [{} if mask is None else {KEY: mask} for mask in masks]
        try:
            with agent.eval_mode():
                return list(map(agent.act, rows, infos))
        finally:
            agent.act_deterministically = usual

    def probability(self, obs: Any, actions: Any, mask: Any, starts: Any) -> Any:
        require_usual_act(self._agent, "action_probability")
        rows, is_batch = self._rows(obs)
        masks, before = self._masks(mask, rows, is_batch), self._recall(starts, len(rows))
        policies, _ = self._policies(rows, masks, before)
        if isinstance(policies[0], _Point):
            raise ValueError("NAF's actions have no density; use predict.")
        if actions is not None:
            sizes = [x.batch_shape[0] for x in policies]
            own = _own_actions(self._actions, actions, len(rows))
            pairs = zip(policies, own.split(sizes), strict=True)
            found = torch.cat([policy.log_prob(x).exp() for policy, x in pairs])
        elif isinstance(self._actions, spaces.Box):
            raise ValueError(
                f"{self._actions} has no list of actions; pass some, for their density."
            )
        else:
            columns = zip(*(x.parts if self._is_hybrid else [x] for x in policies), strict=True)
            tables = map(_probabilities, hybrid.parts_of(self._actions), columns)
            found = hybrid.assemble(self._actions, tables)
        return map_leaves(
            lambda x: x if x is None else x.numpy()[slice(None) if is_batch else 0], found
        )

    def _recall(self, starts: Any, count: int) -> list[Any]:
        """Each row's memory. None starts an episode."""
        if not self._agent.recurrent:
            return [None] * count
        is_new = np.asarray(starts)
        if is_new.shape not in ((), (count,)):
            raise ValueError(f"episode_start is {starts!r}; give one switch, or {count}.")
        if len(self._memories) != count:
            return [None] * count
        return [None if is_new.flat[i % is_new.size] else x for i, x in enumerate(self._memories)]

    @torch.no_grad()
    def _policies(self, rows: list[Any], masks: list[Legal], before: list[Any]) -> tuple[Any, Any]:
        """Distributions whose batches make up the rows, and each row's memory after this step."""
        agent = self._agent
        if not agent.recurrent:
            with evaluating(agent.model):
                output = agent.model(agent.batch_states(rows, CPU, agent.phi))
            return [_as_policy(output, stacked(masks))], []
        outputs, memories = zip(*map(self._step, rows, before), strict=True)
        pairs = zip(outputs, masks, strict=True)
        return [_as_policy(output, stacked([mask])) for output, mask in pairs], memories

    def _step(self, obs: Any, memory: Any) -> tuple[Any, Any]:
        agent = self._agent
        if isinstance(agent, DQN):
            history = following(memory, obs, agent._window)
            return evaluate(agent, [history]), history
        # The kernels may have made the last step.
        memory = map_leaves(lambda x: torch.from_numpy(x) if type(x) is np.ndarray else x, memory)
        with evaluating(agent.model):
            return run_sequence(agent.model, agent.batch_states([obs], CPU, agent.phi), memory, 1)

    def _rows(self, obs: Any) -> tuple[list[Any], bool]:
        """The observations as training gave them to the agent, and whether they are a batch."""
        rows, is_batch = self._split(obs)
        if normalized.takes_raw(self._agent):
            rows = list(map(normalized.raw_if_normalized, rows))
        return list(map(self._read, rows)), is_batch

    def _split(self, obs: Any) -> tuple[list[Any], bool]:
        """A batch is a list of observations, or one whose arrays have a first axis more."""
        space = self._observations
        if _fits(obs, space):
            return [obs], False
        readings = [lambda: list(obs), lambda: unbatch(map_leaves(np.asarray, obs))]
        for read in readings:
            with contextlib.suppress(TypeError, ValueError, IndexError):
                if (rows := read()) and all(_fits(row, space) for row in rows):
                    return rows, True
        is_reset = isinstance(obs, tuple) and len(obs) == 2 and _fits(obs[0], space)
        shown = " ".join(repr(obs).split())
        raise ValueError(
            f"{shown[:80]}{'...' * (len(shown) > 80)} is no finite observation of {space}, nor a "
            f"batch of them.{' Unpack what reset returns: obs, info = env.reset().' * is_reset}"
        )

    def _masks(self, mask: Any, rows: list[Any], is_batch: bool) -> list[Legal]:
        if mask is None and not self._agent.metadata.get(TRAINED_WITH):
            return [None] * len(rows)
        if mask is None and self._has_choices:
            mask, is_batch = list(map(in_observation, rows)), True
            if mask[0] is None:
                raise ValueError(
                    "The agent trained with action masks, so it never learned to avoid illegal "
                    "actions. Pass action_mask=info['action_mask'], or the env's action_masks()."
                )
        if mask is None:
            return [None] * len(rows)
        if not self._has_choices:
            raise ValueError(f"action_mask cannot limit actions of {self._actions}; leave it out.")
        if is_batch and isinstance(mask, Mapping):
            raise ValueError("action_mask is one dict; for a batch, list one for each row.")
        masks = list(mask) if is_batch else [mask]
        if len(masks) != len(rows):
            raise ValueError(
                f"There are {len(masks)} masks; give one for each of {len(rows)} rows."
            )
        return [legal_now({KEY: from_mask(x, self._actions)}) for x in masks]


def has_own_act(agent: Any) -> bool:
    return not agent.act.__module__.startswith("asyncrl.")


def require_usual_act(agent: Any, subject: str) -> None:
    if has_own_act(agent):
        raise ValueError(
            f"{subject} runs only the model, but {type(agent).__name__} has an act of its own. "
            "Do that work in the model, or call agent.act inside agent.eval_mode()."
        )


class _Point:
    """NAF's one best action, in the form of a distribution."""

    def __init__(self, mode: torch.Tensor) -> None:
        self.mode = mode

    def sample(self) -> torch.Tensor:
        return self.mode


def _columns(space: Any, members: list[Any]) -> list[Any]:
    """For each part of a hybrid space, its value in each member."""
    return list(zip(*(hybrid.take_apart(space, x) for x in members), strict=True))


def _probabilities(part: Any, policies: Any) -> torch.Tensor | None:
    if isinstance(part, spaces.Box):
        return None
    return torch.cat([getattr(x, "base_dist", x).probs for x in policies])


def _own_actions(space: Any, actions: Any, count: int) -> torch.Tensor:
    """As the policy draws them."""
    advice = f"give one of {space} for each observation."
    if hybrid.is_hybrid(space):
        try:
            is_listed = isinstance(actions, list)
            columns = (_columns if is_listed else hybrid.take_apart)(space, actions)
            pairs = zip(hybrid.parts_of(space), columns, strict=True)
            return torch.column_stack([_own_actions(part, x, count) for part, x in pairs])
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"actions is {actions!r}; {advice}") from None
    given = np.asarray(actions)
    is_whole = given.size == count * np.prod(space.shape)
    rows: Any = given.reshape(count, *space.shape) if is_whole else [None]
    if not all(_fits(row, space) for row in rows):
        raise ValueError(f"actions is {actions!r}; {advice}")
    own = torch.as_tensor(rows - getattr(space, "start", 0), dtype=torch.float32)
    return own if isinstance(space, spaces.Discrete) else own.reshape(count, -1)


def _as_policy(output: Any, legal: Legal) -> Any:
    """A Q-function's policy is greedy."""
    if isinstance(output, tuple) and isinstance(output[0], Distribution):
        return restrict(output[0], legal)
    value = as_action_value(output)
    if not hasattr(value, "q_values"):
        return _Point(value.greedy_actions)
    logits = torch.full_like(value.q_values, NEVER)
    for i, row in enumerate(logits):
        row[greedy_action(value[i : i + 1], None if legal is None else legal[i])] = 0
    return Categorical(logits=logits)


def _fits(obs: Any, space: Any) -> bool:
    """Unlike `contains`, it lets real numbers have any dtype and stray past their bounds."""
    if space.shape is None:
        return _fields_fit(obs, space)
    try:
        array = np.asarray(obs)
    except ValueError:
        return False
    if array.shape != space.shape or array.dtype.kind not in "biuf":
        return False
    if isinstance(space, spaces.Box):
        return array.dtype.kind != "f" or int(np.count_nonzero(np.isfinite(array))) == array.size
    if isinstance(space, spaces.Discrete):
        return array.item() % 1 == 0 and 0 <= array.item() - int(space.start) < int(space.n)
    with np.errstate(invalid="ignore"):
        cast = array.astype(space.dtype)
    return bool((array == cast).all()) and space.contains(cast)


def _fields_fit(obs: Any, space: Any) -> bool:
    if isinstance(space, spaces.Dict):
        is_dict = isinstance(obs, Mapping)
        return is_dict and all(k in obs and _fits(obs[k], x) for k, x in space.spaces.items())
    if not len(space):  # It stands for a field that is left out.
        return True
    return isinstance(obs, tuple) and len(obs) == len(space) and all(map(_fits, obs, space))
