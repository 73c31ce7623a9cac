"""The fast Atari recipe."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from torch import nn

from asyncrl.agents import A3C
from asyncrl.checks import real_number, whole_number
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.nn import RecurrentSequential
from asyncrl.optimizers import SharedAdam
from asyncrl.presets.centred import (
    CONVOLVED,
    INPUT_SCALE,
    actor_critic_head,
    centred_body,
    find_background,
)
from asyncrl.presets.sizes import build_if_it_fits, checked_sizes
from asyncrl.typed import typed

_WIDTH = 256


@typed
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
        hidden_sizes: Or the widths of several.
        recurrent: End with an LSTM: the last of several layers, or one more after a single one.
    """

    lr: float = 7e-4
    beta: float = 0.01
    t_max: int = 32
    gamma: float = 0.99
    gae_lambda: float = 0.97
    max_grad_norm: float | None = 40.0
    envs_per_worker: int = 4
    centre_input: bool = True
    input_scale: float = INPUT_SCALE
    hidden_size: int = _WIDTH
    hidden_sizes: Sequence[int] | None = None
    recurrent: bool = False

    def __post_init__(self) -> None:
        whole_number("hidden_size", self.hidden_size)
        real_number("input_scale", self.input_scale)
        if self.hidden_sizes is not None and self.hidden_size != _WIDTH:
            raise ValueError("hidden_size and hidden_sizes are both set; keep one of them.")

    def make_agent(
        self,
        env: gym.Env[Any, Any],
        backend: Literal["auto", "torch", "compiled"] = "auto",
        **settings: Any,
    ) -> A3C:
        """A new agent for `env`, which is played at random for a moment to see its background.

        Args:
            settings: Other keywords of `A3C`.
        """
        model = self.make_network(env)
        agent = A3C(
            model,
            SharedAdam(model.parameters(), lr=self.lr, eps=1e-5),
            t_max=self.t_max,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            beta=self.beta,
            max_grad_norm=self.max_grad_norm,
            recurrent=self.recurrent,
            backend=backend,
            **settings,
        )
        agent.network_spec = {"name": "FastA3C", "hidden_sizes": self._sizes()}
        shape = {"hidden_sizes": self._sizes(), "recurrent": self.recurrent}
        agent.given = {"preset": "fast", "lr": self.lr, "beta": self.beta, **shape}
        return agent

    def make_network(self, env: gym.Env[Any, Any]) -> Any:
        """The agent's model alone. If `env` has only its spaces, the background is left black."""
        frames, actions = env.observation_space, env.action_space
        shape = frames.shape or ()
        if shape[1:] != (84, 84) or frames.dtype != np.uint8:
            raise ValueError(f"FastA3C needs 84x84 byte frames, not {frames}; use wrap_deepmind.")
        if not isinstance(actions, gym.spaces.Discrete):
            raise ValueError(f"FastA3C needs Discrete actions, not {actions}; build your own A3C.")
        sizes = self._sizes()
        background = find_background(env) if self.centre_input else np.zeros(shape[1:])
        build = functools.partial(self._network, background, shape[0], sizes, int(actions.n))
        return build_if_it_fits(build, sizes)

    def _sizes(self) -> list[int]:
        return checked_sizes([self.hidden_size] if self.hidden_sizes is None else self.hidden_sizes)

    def _network(self, background: Any, frames: int, sizes: list[int], actions: int) -> nn.Module:
        widths = [CONVOLVED, *sizes]
        dense = widths[:-1] if self.recurrent and len(sizes) > 1 else widths
        return (RecurrentSequential if self.recurrent else nn.Sequential)(
            *centred_body(background, dense[1:], frames, self.input_scale),
            *([nn.LSTM(dense[-1], widths[-1])] if self.recurrent else []),
            actor_critic_head(widths[-1], actions),
        )

    def make_hooks(self, steps: int) -> list[LinearInterpolationHook]:
        """The schedule for a run of `steps` steps."""

        def set_rates(env: Any, agent: A3C, remaining: float) -> None:
            agent.optimizer.param_groups[0]["lr"] = self.lr * remaining
            agent.beta = self.beta * remaining

        return [LinearInterpolationHook(steps, 1.0, 0.0, set_rates)]


def fast_network(
    env: Any,
    *,
    hidden_size: int = _WIDTH,
    hidden_sizes: Sequence[int] | None = None,
    recurrent: bool = False,
    centre_input: bool = True,
    input_scale: float = FastA3C.input_scale,
) -> Any:
    shape: Any = {"hidden_size": hidden_size, "hidden_sizes": hidden_sizes, "recurrent": recurrent}
    return FastA3C(**shape, centre_input=centre_input, input_scale=input_scale).make_network(env)
