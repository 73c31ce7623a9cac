import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from asyncrl.checks import whole_number

_last_seed = 0


def set_random_seed(seed: int) -> None:
    """Seed Python, NumPy and torch, and the workers of later runs."""
    global _last_seed
    _last_seed = whole_number("seed", seed, 0, 2**32 - 1)
    seed_generators(_last_seed)


def last_seed() -> int:
    return _last_seed


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def derive_seed(*keys: int) -> int:
    """A 31-bit seed that is unrelated to that of any other keys."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0] >> 1)


@contextlib.contextmanager
def separate_stream(seed: int) -> Iterator[None]:
    """Run a block on its own random numbers, leaving the surrounding stream untouched."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_generators(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
