import faulthandler

import pytest
import torch

from asyncrl.utils import set_random_seed

torch.set_num_threads(1)  # The tensors are small, and idle threads spin.


@pytest.fixture(autouse=True)
def _seeded():
    set_random_seed(0)


@pytest.fixture(autouse=True)
def _slow_is_not_hung(request):
    if request.node.get_closest_marker("slow"):
        faulthandler.cancel_dump_traceback_later()  # They outlast `faulthandler_timeout`.


@pytest.fixture(params=["compiled", "torch"])
def backend(request):
    return request.param
