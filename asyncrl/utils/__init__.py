"""Small helpers."""

from asyncrl.utils._batch import batch_states
from asyncrl.utils._random import set_random_seed

__all__ = ["batch_states", "set_random_seed"]
