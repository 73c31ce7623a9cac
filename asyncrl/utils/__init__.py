"""Small helpers."""

from asyncrl.utils import env_modifiers
from asyncrl.utils.batch import batch_states
from asyncrl.utils.cores import available_cores
from asyncrl.utils.seeds import set_random_seed

__all__ = ["available_cores", "batch_states", "env_modifiers", "set_random_seed"]
