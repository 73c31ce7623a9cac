"""The interface between an algorithm and a backend."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from numpy.typing import NDArray
from torch import nn

from asyncrl.kernels.jit import Floats
from asyncrl.losses.loss import Loss, LossStatistics
from asyncrl.losses.outputs import Outputs, log_probs_of, parameters_of
from asyncrl.masks import Legal
from asyncrl.memory.flat import Moves
from asyncrl.network import rules
from asyncrl.network.actions import draw_action, draw_actions, greedy_action
from asyncrl.network.gradient_sum import GradientSum
from asyncrl.network.inputs import CPU


class Setup(NamedTuple):
    """What a network is built from.

    Attributes:
        optimizer: None for a network that only runs forward.
        rows: The most observations in one record.
        batched: It learns from replay's batches, in which a recurrent model reads histories.
        in_place: No other process writes to the weights, so it need not work on a copy.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer | None
    phi: Callable[[Any], Any]
    batch_states: Callable[..., Any]
    recurrent: bool
    rows: int
    device: torch.device = CPU
    batched: bool = False
    in_place: bool = False


class Update(NamedTuple):
    """If `problem` names something that was not finite, the update was dropped."""

    problem: str | None
    statistics: LossStatistics  # The loss's, and the `gradient_norm` before clipping.
    steps: int


class Network(abc.ABC):
    """One process's use of a model: run it, read its outputs, and update it by a `Loss`.

    Running it makes a record, with a row of outputs for each observation. A record is a
    sequence (`begin`, and then `step`, `unroll` or `play`), the steps of several envs
    (`begin`, and then `step_batch`), or one batch (`forward`).
    A mask of `legal` actions limits the policy, which is the model's first output.

    Attributes:
        name: Of the backend.
        gradient_sum: If set, `update` adds to it instead of stepping.
        joins_rollouts: Whether one `unroll` may take the observations of any number of rollouts.
    """

    name: str
    gradient_sum: GradientSum | None = None
    joins_rollouts = False
    _legal: Legal = None  # Of the last step, or batch of steps.

    def __init__(self, setup: Setup, moves: Moves) -> None:
        self._setup = setup
        self._accumulated: list[Update] = []

    # Running the model.

    @abc.abstractmethod
    def begin(self, memory: Any = None) -> None:
        """Start a sequence on the latest weights, from a recurrent state or that of a new game."""

    @abc.abstractmethod
    def memory(self) -> Any:
        """The recurrent state after the last step."""

    @abc.abstractmethod
    def step(self, obs: Any, legal: Legal = None, for_update: bool = True) -> None:
        """Add one observation. Unless `for_update`, `unroll` must come before an update."""

    @abc.abstractmethod
    def step_batch(self, inputs: Any, legal: Legal = None, for_update: bool = True) -> None:
        """Add a row for each of the `inputs` from `prepare`. Not for a recurrent model.

        Unless `for_update`, no update of this record may follow.
        """

    @abc.abstractmethod
    def unroll(self, observations: Sequence[Any], legal: Legal = None) -> None:
        """Record a whole sequence. Any steps since `begin` must be its first observations."""

    @abc.abstractmethod
    def play(self, obs: Any, legal: Legal = None, version: int = 0) -> None:
        """Like `step`, with no update to follow. A new `version` means new weights to read."""

    @abc.abstractmethod
    def prepare(self, states: Any) -> Any:
        """Turn a batch of observations into inputs for any network of this backend."""

    @abc.abstractmethod
    def forward(self, inputs: Any, legal: Legal = None) -> None:
        """Record a batch of inputs, on the latest weights."""

    @abc.abstractmethod
    def predict(self, inputs: Any) -> Outputs:
        """Run such a batch in evaluation mode. This may spoil the record."""

    # Reading the record. A backend may override the concrete methods with quicker ones.

    @abc.abstractmethod
    def outputs(self) -> Outputs:
        """Of all rows."""

    @abc.abstractmethod
    def last_output(self) -> Any:
        """What the model returned for the last step, as a batch of one, or for the last batch."""

    def sample(self, deterministic: bool = False) -> Any:
        """An action of the last step's policy."""
        return draw_action(self.last_output()[0], deterministic, self._legal)

    def sample_batch(self, deterministic: bool = False) -> NDArray[Any]:
        """An action for each row of the last `step_batch`."""
        return draw_actions(self.last_output()[0], deterministic, self._legal)

    def policy_parameters(self) -> Floats:
        """The last step's logits, or its means and deviations."""
        return parameters_of(self.last_output()[0])[0].detach().float().numpy()

    def q_values(self) -> Floats:
        """The last step's value of each action."""
        return self.last_output().q_values[0].detach().float().numpy()

    def greedy_action(self, legal: Legal = None) -> Any:
        """The last step's action of the highest value."""
        return greedy_action(self.last_output(), legal)

    def values(self) -> Floats:
        """Of each row's state. They are an actor-critic's second output."""
        return self.outputs().tensors()[1].detach().reshape(-1).float().cpu().numpy()

    @torch.no_grad()
    def log_probs(self, actions: NDArray[Any]) -> Floats:
        """Of the first rows' actions."""
        policy, values, *_ = self.outputs().tensors()
        return log_probs_of(policy, actions, values.numel(), values.device).cpu().numpy()

    @property
    def version(self) -> int:
        """For `play`: it changes when any process updates the weights, if that needs telling."""
        return 0

    # Changing the weights.

    def update(
        self, loss: Loss, max_grad_norm: float | None, l2: float = 0, accumulate: bool = False
    ) -> Update:
        """Descend on the loss of the record, unless something is not finite.

        Args:
            l2: This times the weights joins the gradient, after clipping.
            accumulate: Keep the gradient, and add it to that of the next call.
        """
        statistics = self._differentiate(loss)
        norm, problem = self._backward(loss.rows, accumulate), None
        if not math.isfinite(norm):
            problem = "model output or gradient" if self._inputs_are_finite() else "observation"
        elif not loss.is_finite(statistics):
            problem = "loss"
        elif not rules.rates_are_finite(self._optimizer):
            problem = "learning rate"
        elif accumulate:
            self._accumulated.append(Update(None, statistics, loss.steps))
            return self._accumulated[-1]
        else:
            self._descend(loss.rows, norm, max_grad_norm, l2)
        update = Update(problem, statistics, loss.steps)
        if self._accumulated:
            update, self._accumulated = _merged([*self._accumulated, update]), []
        update.statistics["gradient_norm"] = norm
        return update

    @abc.abstractmethod
    def apply(self, gradient: GradientSum, max_grad_norm: float | None) -> None:
        """Step by the workers' total."""

    @abc.abstractmethod
    def follow(self, leader: Self, keep: float) -> None:
        """The weights = keep * themselves + (1 - keep) * the leader's."""

    def publish(self, everything: bool) -> None:
        """Bring the weights, and with `everything` the optimizer's state, back from a GPU."""
        return

    @property
    def _optimizer(self) -> torch.optim.Optimizer:
        assert self._setup.optimizer is not None
        return self._setup.optimizer

    @abc.abstractmethod
    def _differentiate(self, loss: Loss) -> LossStatistics:
        """Evaluate the loss, as far as `_backward` needs it."""

    @abc.abstractmethod
    def _backward(self, rows: int, accumulate: bool) -> float:
        """Add the weights' gradient to any that was accumulated, and return the norm."""

    @abc.abstractmethod
    def _descend(self, rows: int, norm: float, max_grad_norm: float | None, l2: float) -> None:
        """Step by that gradient, or add it to `gradient_sum`."""

    @abc.abstractmethod
    def _inputs_are_finite(self) -> bool: ...


def _merged(updates: list[Update]) -> Update:
    """The last one, with statistics that are means over the steps of all."""
    last, steps = updates[-1], sum(update.steps for update in updates)
    means = {
        name: sum(x.statistics[name] * x.steps for x in updates) / steps for name in last.statistics
    }
    return Update(last.problem, means, steps)
