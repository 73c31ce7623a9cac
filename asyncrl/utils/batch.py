from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch


def identity(obs: Any) -> Any:
    return obs


def batch_states(states: Sequence[Any], device: torch.device, phi: Callable[[Any], Any]) -> Any:
    """Apply `phi` to each observation and stack copies of the results.

    Dicts and tuples are stacked field by field. float64 becomes torch's default dtype.
    """
    return _stack([phi(state) for state in states], device)


def _stack(items: Sequence[Any], device: torch.device) -> Any:
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _stack([item[key] for item in items], device) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack(field, device) for field in zip(*items, strict=True))
    if isinstance(first, torch.Tensor):
        return torch.stack(list(items)).to(device)
    batch = torch.from_numpy(np.array(items))
    return batch.to(device, torch.get_default_dtype() if batch.dtype == torch.float64 else None)
