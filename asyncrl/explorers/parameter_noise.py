import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.checks import real_number, whole_number
from asyncrl.explorers.epsilon_greedy import linear_decay
from asyncrl.explorers.explorer import Explorer, GreedyAction

_Weights = dict[str, Tensor]
# Given observations, and weights to use in place of the model's, gives Q [B, actions].
QValues = Callable[[list[Any], _Weights], Tensor]
_RECENT_STATES = 32


class ParameterNoise(Explorer, nn.Module):
    """Act greedily on weights with Gaussian noise, drawn once an episode (Plappert et al. 2018).

    The noise's `scale` adapts, until KL(softmax Q || softmax of the noisy Q) is that between a
    greedy and an epsilon-greedy policy: -log(1 - epsilon + epsilon / actions). Actors share the
    scale, and it is saved. Only dense layers get noise.

    Args:
        start_epsilon, end_epsilon, decay_steps: The epsilon to match, which moves linearly.
        scale: The noise's first standard deviation.
        adapt_interval: Steps between an actor's measurements, on its last 32 observations.
        adapt_factor: Each one multiplies or divides the scale by this.
    """

    action_kind = "Discrete"
    scale: Tensor

    def __init__(
        self,
        start_epsilon: float,
        end_epsilon: float,
        decay_steps: int,
        scale: float = 0.01,
        adapt_interval: int = 50,
        adapt_factor: float = 1.01,
    ) -> None:
        super().__init__()
        self.start_epsilon = real_number("start_epsilon", start_epsilon, 0, 1)
        self.end_epsilon = real_number("end_epsilon", end_epsilon, 0, 1)
        self.decay_steps = whole_number("decay_steps", decay_steps, 0)
        self.adapt_interval = whole_number("adapt_interval", adapt_interval)
        self.adapt_factor = real_number("adapt_factor", adapt_factor, 1)
        self.register_buffer("scale", torch.tensor(real_number("scale", scale, 1e-9, 1e3)))
        self.enter_actor(0, 1)

    def select_action(
        self, t: int, greedy_action_func: GreedyAction, action_value: Any = None
    ) -> Any:
        """The agent has put the noise into the values already."""
        return greedy_action_func()

    def compute_epsilon(self, t: int) -> float:
        return linear_decay(self.start_epsilon, self.end_epsilon, self.decay_steps, t)

    def can_share_scale(self, other: Explorer) -> bool:
        """Whether the two can share one scale."""
        names = ("start_epsilon", "end_epsilon", "decay_steps", "adapt_interval", "adapt_factor")
        return all(getattr(self, name) == getattr(other, name, None) for name in names)

    def noisy_weights(self, t: int, obs: Any, model: nn.Module, q_values: QValues) -> _Weights:
        """The weights of this env's episode."""
        self._recent.append(obs)
        self._steps += 1
        if self._steps % self.adapt_interval == 0:
            self._adapt(t, model, q_values)
        if self.env_index not in self._episodes:
            self._episodes[self.env_index] = self._perturb(model)
        return self._episodes[self.env_index]

    def _adapt(self, t: int, model: nn.Module, q_values: QValues) -> None:
        states, epsilon = list(self._recent), self.compute_epsilon(t)
        plain, noisy = (q_values(states, x).log_softmax(1) for x in ({}, self._perturb(model)))
        distance = (plain.exp() * (plain - noisy)).sum(1).mean().item()
        wanted = -math.log(1 - epsilon + epsilon / plain.shape[1])
        if math.isfinite(distance):
            factor = self.adapt_factor if distance < wanted else 1 / self.adapt_factor
            self.scale.fill_(min(max(self.scale.item() * factor, 1e-9), 1e3))

    def _perturb(self, model: nn.Module) -> _Weights:
        dense = {p for x in model.modules() if isinstance(x, nn.Linear) for p in x.parameters()}
        return {
            name: weight.detach() + self.scale * torch.randn(weight.shape)
            for name, weight in model.named_parameters()
            if weight in dense
        }

    def enter_actor(self, index: int, actors: int) -> None:
        self._episodes: dict[int, _Weights] = {}
        self._recent: deque[Any] = deque(maxlen=_RECENT_STATES)
        self._steps = 0

    def end_episode(self) -> None:
        self._episodes.pop(self.env_index, None)
