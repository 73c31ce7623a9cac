"""The table of algorithms. It imports none of them, so that --help is quick."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    """An algorithm's defaults, which were tuned on small tasks.

    Attributes:
        agent: Its class, as "module:Name" within `asyncrl.agents`.
        family: Says what its model returns, and so its default network and the actions it serves.
    """

    agent: str
    family: str
    settings: dict[str, Any]
    for_vectors: Mapping[str, Any] = {}
    for_box_actions: Mapping[str, Any] = {}
    for_batches: Mapping[str, Any] = {}  # From a vector env, all of whose envs fill one update.
    for_vectors_and_box: Mapping[str, Any] = {}

    def defaults(self, is_vector: bool, is_box: bool) -> dict[str, Any]:
        """`is_vector` says that the observations hold no image."""
        usual = {"scale_rewards": True, **self.settings}
        usual |= self.for_vectors if is_vector else {}
        usual |= self.for_box_actions if is_box else {}
        usual |= self.for_vectors_and_box if is_vector and is_box else {}
        return usual


# No max_grad_norm, and no loss per step: each misweighs a last rollout, which biases the values.
_POLICY = {"gamma": 0.99, "act_deterministically": None}
_A3C = {**_POLICY, "lr": 1e-3, "t_max": 32}
# Momentum makes the values swing, since one rollout's errors all have one sign.
_NO_MOMENTUM = {"optimizer": {"name": "adam", "betas": (0.0, 0.99)}}
_A3C_FOR_VECTORS = {**_NO_MOMENTUM, "lr": 1.5e-3, "t_max": 64, "gae_lambda": 0.98, "beta": 0.004}
_A3C_FOR_BOX = {"gamma": 0.995, "gae_lambda": 0.92, "beta": 0.0005}
_ACER = {**_POLICY, "lr": 2e-4, "t_max": 20, "beta": 0.005}
_ACER |= {"n_times_replay": 4, "replay_start_size": 1000, "normalize_loss_by_steps": False}
_ACER_FOR_BOX = {"lr": 1e-3, "beta": 0.0, "use_Q_opc": True}
_IMPALA_FOR_VECTORS = {"trace_lambda": 0.95, "beta": 0.003}
# Those of Huang et al. 2022. Steps are shuffled, so max_grad_norm favours no part of an episode.
_PPO = {**_POLICY, "lr": 3e-4, "value_func_coef": 0.5, "max_grad_norm": 0.5}
_PPO_FOR_BOX = {"gamma": 0.995, "entropy_coef": 0.005}
_Q = {"lr": 5e-4, "t_max": 5, "gamma": 0.99}
_Q |= {"target_update_interval": 1000, "final_exploration_steps": 100_000}
_DQN = {"lr": 1e-3, "gamma": 0.99, "double": True, "replay_start_size": 500}
_DQN |= {"minibatch_size": 64, "update_interval": 2, "target_update_interval": 200}
_DQN_FOR_BOX = {"update_interval": 1}

RECIPES = {
    "a3c": Recipe(
        "a3c:A3C", "A3C", _A3C, _A3C_FOR_VECTORS, _A3C_FOR_BOX, {"t_max": 8}, {"lr": 3e-3}
    ),
    "acer": Recipe("acer:ACER", "ACER", _ACER, {}, _ACER_FOR_BOX),
    "one-step-q": Recipe("async_q:OneStepQ", "Q-learning", _Q),
    "one-step-sarsa": Recipe("async_q:OneStepSarsa", "Q-learning", _Q),
    "n-step-q": Recipe("async_q:NStepQ", "Q-learning", _Q),
    "dqn": Recipe("dqn:DQN", "DQN", _DQN, {}, _DQN_FOR_BOX),
    "impala": Recipe("impala:IMPALA", "A3C", _A3C, _IMPALA_FOR_VECTORS),
    "ppo": Recipe("ppo:PPO", "A3C", _PPO, {}, _PPO_FOR_BOX),
}
ALGORITHMS = tuple(RECIPES)
"""The names that `make_agent`, `Learner` and the command take."""
