"""The fast Atari recipe."""

import dataclasses
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from torch import nn

from asyncrl.agents import A3C
from asyncrl.checks import real_number, whole_number
from asyncrl.episodes import Player
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.initializers import init_normal
from asyncrl.nn import Branched, InputNormalization
from asyncrl.optimizers import SharedAdam
from asyncrl.policies import SoftmaxCategoricalHead
from asyncrl.utils.seeds import derive_seed, last_seed

_BACKGROUND_STEPS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class FastA3C:
    """A3C tuned for wall-clock time on stacks of 84x84 Atari frames.

    Example:
        recipe = FastA3C()
        train_agent_async(
            outdir, 2, make_env, steps=steps,
            agent=recipe.make_agent(make_env(0, False)),
            global_step_hooks=recipe.make_hooks(steps),
            envs_per_worker=recipe.envs_per_worker,
        )

    Attributes:
        lr, beta: Adam's first learning rate, and the first entropy weight. Both fall to 0.
        centre_input: Subtract the game's background, so that only what moves is non-zero.
        input_scale: Multiplies each pixel, of 0 to 255, after that.
        hidden_size: The width of the dense layer. The convolutions are those of the paper.
    """

    lr: float = 7e-4
    beta: float = 0.01
    t_max: int = 32
    gamma: float = 0.99
    gae_lambda: float = 0.97
    max_grad_norm: float = 40.0
    envs_per_worker: int = 4
    centre_input: bool = True
    input_scale: float = 8 / 255
    hidden_size: int = 256

    def __post_init__(self) -> None:
        whole_number("hidden_size", self.hidden_size)
        real_number("input_scale", self.input_scale)

    def make_agent(
        self, env: gym.Env[Any, Any], backend: Literal["auto", "torch", "compiled"] = "auto"
    ) -> A3C:
        """A new agent for `env`, which is played at random for a moment to see its background."""
        frames, actions = env.observation_space, env.action_space
        shape = frames.shape or ()
        if shape[1:] != (84, 84) or frames.dtype != np.uint8:
            raise ValueError(f"FastA3C needs 84x84 byte frames, not {frames}; use wrap_deepmind.")
        if not isinstance(actions, gym.spaces.Discrete):
            raise ValueError(f"FastA3C needs Discrete actions, not {actions}; build your own A3C.")
        n_actions, width = int(actions.n), int(self.hidden_size)
        background = _background(env, n_actions) if self.centre_input else np.zeros(shape[1:])
        policy = nn.Sequential(
            init_normal(nn.Linear(width, n_actions), 0.1), SoftmaxCategoricalHead()
        )
        model = nn.Sequential(
            InputNormalization(background, self.input_scale),
            init_normal(nn.Conv2d(shape[0], 16, 8, stride=4)),
            nn.ReLU(),
            init_normal(nn.Conv2d(16, 32, 4, stride=2)),
            nn.ReLU(),
            nn.Flatten(),
            init_normal(nn.Linear(2592, width)),
            nn.ReLU(),
            Branched(policy, init_normal(nn.Linear(width, 1), 0.1)),
        )
        agent = A3C(
            model,
            SharedAdam(model.parameters(), lr=self.lr, eps=1e-5),
            t_max=self.t_max,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            beta=self.beta,
            max_grad_norm=self.max_grad_norm,
            backend=backend,
        )
        sizes = {"frames": shape[0], "hidden_size": width, "actions": n_actions}
        agent._network_spec = {"name": "FastA3C", **sizes}
        return agent

    def make_hooks(self, steps: int) -> list[LinearInterpolationHook]:
        """The schedule for a run of `steps` steps."""

        def set_rates(env: Any, agent: A3C, remaining: float) -> None:
            agent.optimizer.param_groups[0]["lr"] = self.lr * remaining
            agent.beta = self.beta * remaining

        return [LinearInterpolationHook(steps, 1.0, 0.0, set_rates)]


def _background(env: gym.Env[Any, Any], n_actions: int) -> np.ndarray[Any, Any]:
    """Each pixel's median under random play."""
    seed = derive_seed(last_seed())
    player, frames = Player(env, max_episode_len=None), []
    player.reset(seed)
    for action in np.random.default_rng(seed).integers(n_actions, size=_BACKGROUND_STEPS):
        player.step(action)
        frames.append(player.obs[-1].copy())
        if player.needs_reset:
            player.reset()
    return np.median(frames, axis=0)
