"""Where the kernels keep a model's parameters. This needs no observation, and so no trace."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from asyncrl.kernels.jit import Floats, Ints
from asyncrl.kernels.layer import padded
from asyncrl.memory.flat import CannotMoveError, Moves, Slot, pack, place
from asyncrl.network import rules
from asyncrl.network.watch import NotCompilableError

_COUNTS_IN_FLIGHT = 256  # Workers that are in the middle of counting a step.


class Layout:
    """A layer's weight is a matrix with a row per input. Any other parameter is one row.

    Rows are padded with zeros to whole vectors, and lie end to end in one flat buffer.

    Attributes:
        slots, shapes: Of each parameter.
        matrices: The weights of layers.
        trained: The parameters that are not frozen.
    """

    def __init__(self, model: nn.Module) -> None:
        kinds = nn.Linear, nn.Conv2d, nn.LSTM, nn.GRU
        layers = [module for module in model.modules() if isinstance(module, kinds)]
        named = [pair for layer in layers for pair in layer.named_parameters(recurse=False)]
        self.matrices = {p for name, p in named if name.startswith("weight") and p.ndim in (2, 4)}
        self.slots: dict[Tensor, Slot] = {}
        self.shapes: dict[Tensor, tuple[int, int]] = {}
        self.size = 0
        for p in model.parameters():
            rows, columns, strides = 1, padded(p.numel()), torch.empty(p.shape).stride()
            if p in self.matrices:
                rows, columns = p.shape[1:].numel(), padded(len(p))
                pixel = p.shape[1] * columns
                strides = (1, columns) if p.ndim == 2 else (1, columns, p.shape[3] * pixel, pixel)
            self.slots[p], self.shapes[p] = Slot(self.size, strides), (rows, columns)
            self.size += rows * columns
        self.trained = [p for p in self.slots if p.requires_grad]

    def span(self, parameter: Tensor) -> tuple[int, int]:
        start, (rows, columns) = self.slots[parameter].offset, self.shapes[parameter]
        return start, start + rows * columns

    def matrix(self, flat: Floats, parameter: Tensor) -> Floats:
        return flat[slice(*self.span(parameter))].reshape(self.shapes[parameter])

    def view(self, flat: Tensor, parameter: Tensor) -> Tensor:
        """Its part of a flat buffer, in its own shape."""
        offset, strides = self.slots[parameter]
        return flat[offset:].as_strided(parameter.shape, strides)

    def place(self, moves: Moves, tensors: dict[Tensor, Tensor] | None = None) -> Floats:
        """Make the parameters, or a tensor for each of some, strided views of one buffer."""
        tensors = tensors or {p: p for p in self.slots}
        with _refusing_to_move():
            return place(
                [*tensors.values()], [self.slots[p] for p in tensors], self.size, moves
            ).numpy()

    def place_state(self, optimizer: Optimizer, moves: Moves) -> tuple[Floats, Floats, Ints]:
        """The optimizer's squares and means, likewise, and its counts of steps."""
        pairs = {p: rules.moving_averages(optimizer, p) for p in self.trained}
        squares, means = (self.place(moves, {p: x[i] for p, x in pairs.items()}) for i in (0, 1))
        with _refusing_to_move():
            counts = pack([optimizer.state[p]["step"] for p in self.trained], moves)
        is_adam = "exp_avg" in optimizer.state[self.trained[0]]
        if is_adam and counts.max() > 2 * counts.min() + _COUNTS_IN_FLIGHT:
            raise NotCompilableError("Adam has taken far fewer steps for some parameters")
        return squares, means, counts.numpy()


@contextlib.contextmanager
def _refusing_to_move() -> Iterator[None]:
    try:
        yield
    except CannotMoveError:
        raise NotCompilableError("the run began with other parts, or on torch") from None
