import pytest
import torch

from asyncrl.utils import set_random_seed

torch.set_num_threads(1)  # The tensors are small, and idle threads spin.


@pytest.fixture(autouse=True)
def _seeded():
    set_random_seed(0)


@pytest.fixture(params=["compiled", "torch"])
def backend(request):
    return request.param
