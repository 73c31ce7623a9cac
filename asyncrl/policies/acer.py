"""The last layer of an ACER model, which gives (policy, action values, state values)."""

from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution

from asyncrl.errors import MisfitError
from asyncrl.q_functions import ContinuousActionValue, DiscreteActionValue


class ACERDiscreteActionHead(nn.Module):
    """V is the policy's mean of Q.

    Args:
        pi: Ends in `SoftmaxCategoricalHead`.
        q: Ends in `DiscreteActionValueHead`.
    """

    def __init__(self, pi: nn.Module, q: nn.Module) -> None:
        super().__init__()
        self.pi, self.q = pi, q

    def forward(self, obs: Any) -> tuple[Distribution, DiscreteActionValue, Tensor]:
        policy, action_value = self.pi(obs), self.q(obs)
        if not hasattr(policy, "probs") or not hasattr(action_value, "q_values"):
            raise MisfitError(
                "ACERDiscreteActionHead lacks a head. End pi with SoftmaxCategoricalHead(), "
                "and q with DiscreteActionValueHead()."
            )
        return policy, action_value, (policy.probs * action_value.q_values).sum(1)


class ACERContinuousActionHead(nn.Module):
    """The stochastic dueling network (Wang et al. 2017, eq. 13).

    Q(x, a) = V(x) + A(x, a) - the mean of A(x, u) over `n` samples u of the policy.

    Args:
        pi: Ends in a Gaussian head.
        v: Gives values [B, 1].
        adv: Maps the tuple (input, actions) to advantages [B, 1].
    """

    def __init__(self, pi: nn.Module, v: nn.Module, adv: nn.Module, n: int = 5) -> None:
        super().__init__()
        self.pi, self.v, self.adv, self.n = pi, v, adv, n

    def forward(self, obs: Any) -> tuple[Distribution, ContinuousActionValue, Tensor]:
        policy, value = self.pi(obs), self.v(obs)

        def evaluate(actions: Tensor) -> Tensor:
            baseline = sum(self.adv((obs, policy.sample())) for _ in range(self.n)) / self.n
            return value + self.adv((obs, actions)) - baseline

        return policy, ContinuousActionValue(evaluate), value
