"""An agent for any Gymnasium env, with a default network and settings for small tasks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from torch import nn

from asyncrl.agents import A3C, ACER, DQN, IMPALA, NStepQ, OneStepQ, OneStepSarsa
from asyncrl.agents.fit import require_served
from asyncrl.checks import real_number
from asyncrl.optimizers import SharedAdam
from asyncrl.presets.dqn import DqnOptions
from asyncrl.presets.features import Features
from asyncrl.presets.networks import NetworkBuilder, usual_sizes
from asyncrl.presets.sizes import build_if_it_fits, checked_sizes
from asyncrl.presets.unused import unused_settings
from asyncrl.replay_buffers import EpisodicReplayBuffer
from asyncrl.typed import converted, kinds_of, typed


class _Recipe(NamedTuple):
    agent: Callable[..., Any]
    family: str
    network: Callable[..., nn.Module]
    settings: dict[str, Any]
    for_box_actions: dict[str, Any] | None = None


# No max_grad_norm, and no loss per step: each misweighs a last rollout, which biases the values.
_POLICY = {"gamma": 0.99, "act_deterministically": None}
_A3C = {**_POLICY, "lr": 1e-3, "t_max": 32}
_A3C_FOR_BOX = {"t_max": 16, "gae_lambda": 0.0, "beta": 0.1}
_ACER = {**_POLICY, "lr": 2e-4, "t_max": 20, "beta": 0.05}
_ACER |= {"n_times_replay": 4, "replay_start_size": 1000, "normalize_loss_by_steps": False}
_ACER_FOR_BOX = {"lr": 1e-3, "beta": 0.0, "use_Q_opc": True}
_IMPALA_FOR_BOX = {"t_max": 16, "trace_lambda": 0.0, "beta": 0.1}
_Q = {"lr": 5e-4, "t_max": 5, "gamma": 0.99}
_Q |= {"target_update_interval": 1000, "final_exploration_steps": 100_000}
_DQN = {"lr": 1e-3, "gamma": 0.98, "double": True, "replay_start_size": 500}
_DQN |= {"minibatch_size": 64, "update_interval": 2, "target_update_interval": 200}
_DQN_FOR_BOX = {"gamma": 0.99, "update_interval": 1}
_RECIPES = {
    "a3c": _Recipe(A3C, "A3C", NetworkBuilder.actor_critic, _A3C, _A3C_FOR_BOX),
    "acer": _Recipe(ACER, "ACER", NetworkBuilder.acer, _ACER, _ACER_FOR_BOX),
    "one-step-q": _Recipe(OneStepQ, "Q-learning", NetworkBuilder.q_function, _Q),
    "one-step-sarsa": _Recipe(OneStepSarsa, "Q-learning", NetworkBuilder.q_function, _Q),
    "n-step-q": _Recipe(NStepQ, "Q-learning", NetworkBuilder.q_function, _Q),
    "dqn": _Recipe(DQN, "DQN", NetworkBuilder.dqn, _DQN, _DQN_FOR_BOX),
    "impala": _Recipe(IMPALA, "A3C", NetworkBuilder.actor_critic, _A3C, _IMPALA_FOR_BOX),
}
ALGORITHMS = tuple(_RECIPES)
"""The names that `make_agent`, `Learner` and the command take."""
_REPLAY_STEPS = 50_000


def declarations(algorithm: str) -> list[Callable[..., Any]]:
    """What declares the settings of `make_agent` for this algorithm."""
    agent = _RECIPES[algorithm].agent
    return [agent, DqnOptions, make_agent] if agent is DQN else [agent, make_agent]


@typed
def make_agent(
    algorithm: str,
    env: gym.Env[Any, Any],
    *,
    lr: float | None = None,
    hidden_sizes: Sequence[int] | None = None,
    recurrent: bool = False,
    normalize: bool = False,
    **settings: Any,
) -> Any:
    """Build an agent, its network and a shared Adam from the env's spaces.

    Args:
        algorithm: One of `ALGORITHMS`.
        lr: The learning rate. None: the algorithm's default.
        hidden_sizes: The dense layers. None: two of 64, or one of 256 after an image's
            convolutions.
        recurrent: Make the last hidden layer an LSTM. Not for the asynchronous Q-learners.
        normalize: Standardise a vector's fields by running statistics, which workers share.
        settings: For the agent's constructor, in place of the defaults. DQN also takes `dueling`,
            `c51`, `memory`, `prioritized`, `num_steps`, `replay_capacity`, `start_epsilon`,
            `final_epsilon`, `final_exploration_steps` and `hindsight=True`.
    """
    if algorithm not in _RECIPES:
        raise ValueError(f"algorithm is {algorithm!r}; use one of {', '.join(ALGORITHMS)}.")
    recipe, actions = _RECIPES[algorithm], env.action_space
    require_served(recipe.family, actions)
    if recurrent and recipe.family == "Q-learning":
        raise ValueError(f"{algorithm} has no recurrent form; use a3c, acer, impala or dqn.")
    given = converted(settings, kinds_of(*declarations(algorithm)))
    unused = unused_settings(algorithm, actions, given | {"recurrent": recurrent})
    for name, reason in unused.items():
        raise ValueError(f"{name} would have no effect, since {reason}; leave it out.")
    features, head, settings = Features(env.observation_space), {}, dict(given)
    sizes = checked_sizes(usual_sizes(features) if hidden_sizes is None else hidden_sizes)
    defaults = {**recipe.settings, "phi": features}
    if recipe.agent is DQN:
        options = DqnOptions.take_from(settings)
        defaults, head = defaults | options.parts(actions, settings), options.network()
    shape = {"hidden_sizes": sizes, "recurrent": recurrent, "normalize": normalize}
    spec = {"name": algorithm, **shape, **head}
    memory = head.pop("memory", None) or ("lstm" if recurrent else None)
    model = build_if_it_fits(
        lambda: recipe.network(NetworkBuilder(features, actions, sizes, memory, normalize), **head),
        sizes,
    )

    if isinstance(actions, gym.spaces.Box):
        defaults |= recipe.for_box_actions or {}
    if recipe.agent is ACER:
        defaults["replay_buffer"] = EpisodicReplayBuffer(_REPLAY_STEPS)
    if memory:
        defaults["recurrent"] = True
    default_lr = defaults.pop("lr")
    optimizer = SharedAdam(
        model.parameters(), lr=default_lr if lr is None else real_number("lr", lr)
    )
    agent = recipe.agent(model, optimizer, **{**defaults, **settings})
    agent.network_spec = spec
    note_defaults(agent, given | ({} if lr is None else {"lr": lr}))
    return agent


def note_defaults(agent: Any, given: Mapping[str, Any]) -> None:
    """So that a resumed run keeps the defaults that it began with."""
    chosen = {name: getattr(agent, name) for name in agent.hyperparameters}
    chosen |= agent.optimizer.defaults
    agent.defaulted = {name: value for name, value in chosen.items() if name not in given}
