"""The presets: by name and algorithm, a network and the settings that go on the defaults."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from asyncrl.presets import centred, papers
from asyncrl.presets.fast_a3c import FastA3C, fast_network

_Settings = dict[str, Any]


class Preset(NamedTuple):
    """Its `network` is a function of the env, and of those settings that it has keywords for.

    Attributes:
        falling: What falls to 0 over the run, unless `anneal` is off.
    """

    network: Callable[..., nn.Module] | None = None
    settings: Mapping[str, Any] = {}
    falling: tuple[str, ...] = ()
    is_for_atari: bool = True


_DRAWN: _Settings = {"act_deterministically": False}  # A greedy agent can wait for ever to serve.
_FAST: _Settings = {
    name: getattr(FastA3C, name) for name in ("lr", "beta", "t_max", "gamma", "max_grad_norm")
}
_FAST |= {**_DRAWN, "optimizer": {"name": "adam", "eps": 1e-5}}
_RMSPROP: _Settings = {"name": "rmsprop-eps-inside-sqrt", "eps": 0.1, "alpha": 0.99}
_TUNED = _FAST | {"lr": 7e-4, "gae_lambda": 0.92}
_TUNED["optimizer"] = {"name": "rmsprop-debiased", "eps": 1e-8, "alpha": 0.999}
_PAPER: _Settings = {"lr": 7e-4, "t_max": 5, "max_grad_norm": 40.0, "optimizer": _RMSPROP}
_PAPER["phi"] = papers.scale_pixels
_Q: _Settings = {
    "target_update_interval": 10_000,
    "final_exploration_steps": 10**6,
    "eval_epsilon": 0.05,
}
_ACER: _Settings = {
    **_DRAWN,
    "beta": 0.01,
    "replay_start_size": 10_000,
    "normalize_loss_by_steps": True,
}
_ACER |= {"replay_capacity": 62_500, "max_grad_norm": 40.0}
_DQN: _Settings = {"gamma": 0.99, "double": False, "minibatch_size": 32, "num_steps": 1}
_DQN_FOR_ATARI: _Settings = {
    "gamma": 0.99,
    "minibatch_size": 32,
    "update_interval": 4,
    "eval_epsilon": 0.05,
}
_DQN_FOR_ATARI |= {"final_epsilon": 0.01}
_DQN_ADAM: _Settings = {"name": "adam", "eps": 1.5e-4}  # Hessel et al. 2018.
_TUNED_DQN = _DQN_FOR_ATARI | {"lr": 3e-4, "optimizer": _DQN_ADAM, "eval_epsilon": 0.01}
_TUNED_DQN |= {"replay_start_size": 10_000, "replay_capacity": 200_000, "num_steps": 3}
_TUNED_DQN |= {"target_update_interval": 2000, "final_exploration_steps": 100_000, "double": True}
# Schulman et al. 2017, table 5.
_PPO: _Settings = {"lr": 2.5e-4, "update_interval": 1024, "minibatch_size": 256, "epochs": 3}
_PPO |= {**_DRAWN, "clip_eps": 0.1, "optimizer": _FAST["optimizer"]}
# Standardised advantages are larger than A3C's, so the entropy needs more weight beside them.
_TUNED_PPO = _PPO | {"lr": 5e-4, "minibatch_size": 128, "entropy_coef": 0.05, "lambd": 0.92}
_PAPER_PPO = _PPO | {"value_func_coef": 1.0, "phi": papers.scale_pixels}
_TUNED_AND_FAST = {
    "impala": Preset(fast_network, {**_FAST, "trace_lambda": FastA3C.gae_lambda}, ("lr", "beta")),
    "acer": Preset(
        centred.acer_network, {**_ACER, "lr": 3e-4, "optimizer": _FAST["optimizer"]}, ("lr",)
    ),
}

PRESETS: dict[str, dict[str, Preset]] = {
    "tuned": {
        "a3c": Preset(centred.a3c_network, _TUNED, ("lr", "beta")),
        "ppo": Preset(centred.a3c_network, _TUNED_PPO, ("lr", "entropy_coef")),
        "dqn": Preset(centred.dqn_network, _TUNED_DQN, ("lr",)),
        **_TUNED_AND_FAST,
    },
    "fast": {
        "a3c": Preset(fast_network, {**_FAST, "gae_lambda": FastA3C.gae_lambda}, ("lr", "beta")),
        **_TUNED_AND_FAST,
    },
    "paper": {
        "ppo": Preset(papers.a3c_network, _PAPER_PPO, ("lr", "clip_eps")),
        "a3c": Preset(papers.a3c_network, _PAPER | _DRAWN, ("lr",)),
        "acer": Preset(
            papers.acer_network, {**_PAPER, **_ACER, "optimizer": _RMSPROP | {"eps": 4e-3}}, ("lr",)
        ),
        **dict.fromkeys(
            ["one-step-q", "one-step-sarsa", "n-step-q"],
            Preset(papers.q_network, _PAPER | _Q, ("lr",)),
        ),
        "dqn": Preset(
            papers.dqn_network,
            {**_DQN, **_DQN_FOR_ATARI, **_Q, "lr": 1e-4, "replay_capacity": 10**6}
            | {"replay_start_size": 50_000, "optimizer": _DQN_ADAM},
        ),
    },
    "pfrl": {
        "dqn": Preset(
            papers.gym_dqn_network,
            {**_DQN, "update_interval": 1, "target_update_interval": 100, "final_epsilon": 0.1}
            | {"replay_capacity": 500_000, "replay_start_size": 1000},
            is_for_atari=False,
        )
    },
}
# What Atari changes in the default networks' settings.
PLAIN_FOR_ATARI = {
    "a3c": {"lr": 7e-4, **_DRAWN},
    "impala": {"lr": 7e-4, **_DRAWN},
    "ppo": {"lr": 2.5e-4, "update_interval": 1024, "minibatch_size": 256, "epochs": 4, **_DRAWN}
    | {"clip_eps": 0.1},
    "acer": {"lr": 3e-4, "beta": 0.01, **_DRAWN},
    "dqn": {**_DQN_FOR_ATARI, "lr": 2e-4, "replay_start_size": 10_000}
    | {"target_update_interval": 2000, "final_exploration_steps": 100_000},
}
FAST_ON_ATARI = ("a3c", "impala")  # In a stored run that names no preset.
