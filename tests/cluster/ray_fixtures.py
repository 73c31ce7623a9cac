"""For the files that run inside scripts/isolated."""

import logging
from pathlib import Path

import pytest
import ray_nodes


@pytest.fixture(autouse=True)
def _nothing_tries_to_leave(caplog):
    assert ray_nodes.is_isolated()
    caplog.set_level(logging.INFO)
    yield
    assert ray_nodes.attempts_to_leave() == 0


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        root = Path(__file__).parents[2]
        patch.setenv("PYTHONPATH", f"{root}:{root}/tests:{root}/examples/dqn")
        with ray_nodes.cluster(nodes=2) as started:
            for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_TMPDIR"):
                patch.setenv(name, started.environment[name])
            yield started
