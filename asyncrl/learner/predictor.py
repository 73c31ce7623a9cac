"""An agent's actions and their probabilities, for one observation or for a batch."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Distribution

from asyncrl import normalized
from asyncrl.agents import DQN
from asyncrl.agents.history import following
from asyncrl.episodes import action_converter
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
from asyncrl.network.inputs import as_action_value, evaluate, evaluating, run_sequence, unbatch
from asyncrl.nn import RunningNormalization
from asyncrl.observations import observation_reader
from asyncrl.trees import map_leaves

_CPU = torch.device("cpu")


class Predictor:
    """With memory, each row of a batch is an episode of its own."""

    def __init__(self, agent: Any, observations: Any, actions: Any) -> None:
        self._agent, self._observations, self._actions = agent, observations, actions
        self._memories: list[Any] = []
        if any(isinstance(x, RunningNormalization) for x in agent.model.modules()):
            normalized.remember_raw_observations()

    def predict(self, obs: Any, deterministic: bool, mask: Any, starts: Any) -> Any:
        rows, is_batch = self._rows(obs)
        policies, self._memories = self._policies(rows, self._masks(mask, rows, is_batch), starts)
        chosen = torch.cat([x.mode if deterministic else x.sample() for x in policies]).numpy()
        into_space = action_converter(self._actions) or int
        actions = [into_space(x if x.ndim else x.item()) for x in chosen]
        return np.array(actions) if is_batch else actions[0]

    def probability(self, obs: Any, actions: Any, mask: Any, starts: Any) -> Any:
        rows, is_batch = self._rows(obs)
        policies, _ = self._policies(rows, self._masks(mask, rows, is_batch), starts)
        if isinstance(policies[0], _Point):
            raise ValueError("NAF's actions have no density; use predict.")
        if actions is not None:
            sizes = [x.batch_shape[0] for x in policies]
            pairs = zip(policies, self._own_actions(actions, len(rows)).split(sizes), strict=True)
            found = torch.cat([policy.log_prob(x).exp() for policy, x in pairs])
        elif isinstance(self._actions, spaces.Box):
            raise ValueError(
                f"{self._actions} has no list of actions; pass some, for their density."
            )
        else:
            found = torch.cat([getattr(x, "base_dist", x).probs for x in policies])
        return found.numpy() if is_batch else found.numpy()[0]

    @torch.no_grad()
    def _policies(self, rows: list[Any], masks: list[Legal], starts: Any) -> tuple[list[Any], Any]:
        """Distributions whose batches make up the rows, and each row's memory after this step."""
        agent = self._agent
        if not agent.recurrent:
            with evaluating(agent.model):
                output = agent.model(agent.batch_states(rows, _CPU, agent.phi))
            return [_as_policy(output, stacked(masks))], []
        if np.shape(starts) not in ((), (len(rows),)):
            raise ValueError(f"episode_start is {starts!r}; give one switch, or {len(rows)}.")
        before = self._memories if len(self._memories) == len(rows) else [None] * len(rows)
        is_new = np.broadcast_to(starts, len(rows))
        steps = [self._step(x, None if is_new[i] else before[i]) for i, x in enumerate(rows)]
        outputs, memories = zip(*steps, strict=True)
        pairs = zip(outputs, masks, strict=True)
        return [_as_policy(output, stacked([mask])) for output, mask in pairs], list(memories)

    def _step(self, obs: Any, memory: Any) -> tuple[Any, Any]:
        agent = self._agent
        if isinstance(agent, DQN):
            history = following(memory, obs, agent._window)
            return evaluate(agent, [history]), history
        with evaluating(agent.model):
            return run_sequence(agent.model, agent.batch_states([obs], _CPU, agent.phi), memory, 1)

    def _rows(self, obs: Any) -> tuple[list[Any], bool]:
        """The observations as training gave them to the agent, and whether they are a batch."""
        rows, is_batch = self._split(obs)
        if normalized.takes_raw(self._agent):
            rows = list(map(normalized.raw_if_normalized, rows))
        return list(map(observation_reader(self._observations), rows)), is_batch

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
        takes_masks = isinstance(self._actions, spaces.Discrete | spaces.MultiDiscrete)
        if mask is None and takes_masks and self._agent.metadata.get(TRAINED_WITH):
            mask, is_batch = list(map(in_observation, rows)), True
            if mask[0] is None:
                raise ValueError(
                    "The agent trained with action masks, so it never learned to avoid illegal "
                    "actions. Pass action_mask=info['action_mask'], or the env's action_masks()."
                )
        if mask is None:
            return [None] * len(rows)
        if not takes_masks:
            raise ValueError(f"action_mask cannot limit actions of {self._actions}; leave it out.")
        masks = list(mask) if is_batch else [mask]
        if len(masks) != len(rows):
            raise ValueError(
                f"There are {len(masks)} masks; give one for each of {len(rows)} rows."
            )
        return [legal_now({KEY: from_mask(x, self._actions)}) for x in masks]

    def _own_actions(self, actions: Any, count: int) -> torch.Tensor:
        space, given = self._actions, np.asarray(actions)
        is_whole = given.size == count * np.prod(space.shape)
        rows: Any = given.reshape(count, *space.shape) if is_whole else [None]
        if not all(_fits(row, space) for row in rows):
            raise ValueError(f"actions is {actions!r}; give one of {space} for each observation.")
        own = torch.as_tensor(rows - getattr(space, "start", 0), dtype=torch.float32)
        return own if isinstance(space, spaces.Discrete) else own.reshape(count, -1)


class _Point:
    """NAF's one best action, in the form of a distribution."""

    def __init__(self, mode: torch.Tensor) -> None:
        self.mode = mode

    def sample(self) -> torch.Tensor:
        return self.mode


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
    if isinstance(space, spaces.Dict):
        is_dict = isinstance(obs, Mapping) and space.keys() <= obs.keys()
        return is_dict and all(_fits(obs[key], child) for key, child in space.items())
    if isinstance(space, spaces.Tuple):
        if not len(space):  # It stands for a field that is left out.
            return True
        return isinstance(obs, tuple) and len(obs) == len(space) and all(map(_fits, obs, space))
    try:
        array = np.asarray(obs)
    except ValueError:
        return False
    if array.shape != space.shape or array.dtype.kind not in "biuf":
        return False
    if isinstance(space, spaces.Box):
        return bool(np.isfinite(array).all())
    with np.errstate(invalid="ignore"):
        cast = array.astype(space.dtype)
    return bool((array == cast).all()) and space.contains(cast)
