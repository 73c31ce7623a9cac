"""Small helpers."""

from asyncrl.utils import env_modifiers
from asyncrl.utils._batch import batch_states
from asyncrl.utils._cores import available_cores
from asyncrl.utils._random import set_random_seed

__all__ = ["available_cores", "batch_states", "env_modifiers", "set_random_seed"]
