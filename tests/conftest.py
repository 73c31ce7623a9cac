import faulthandler
import os
from pathlib import Path

import pytest
import torch
from dqn_toys import make_dqn
from toys import make_acer, make_agent

from asyncrl.utils import set_random_seed

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before any test imports onnxruntime.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
torch.set_num_threads(1)  # The tensors are small, and idle threads spin.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Compile once, before the tests' processes start: Numba's cache has no lock."""
    for agent in (make_agent(), make_acer(), make_dqn()):
        agent.warm_up(synchronous=True)


@pytest.fixture(autouse=True)
def _seeded():
    set_random_seed(0)


@pytest.fixture(autouse=True)
def _new_user(tmp_path_factory, monkeypatch):
    """Nobody's record of trusted envs is read or written."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))


@pytest.fixture(autouse=True)
def _slow_is_not_hung(request):
    if request.node.get_closest_marker("slow"):
        faulthandler.cancel_dump_traceback_later()  # They outlast `faulthandler_timeout`.


@pytest.fixture(params=["compiled", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def fixtures():
    return Path(__file__).parent / "fixtures"
