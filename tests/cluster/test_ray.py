"""Runs the files whose tests start Ray, each in a network namespace with no way out."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ISOLATED = HERE.parents[1] / "scripts/isolated"


def run_isolated(*arguments):
    if subprocess.run([ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("It needs Linux's unshare and ip, and the right to make namespaces.")
    command = [ISOLATED, sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ISOLATED.parent)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("file", "tier"),
    [
        ("on_ray.py", "not slow"),
        pytest.param("on_ray.py", "slow", marks=pytest.mark.slow),
        pytest.param("faults_on_ray.py", "not slow", marks=pytest.mark.slow),
        pytest.param("study_on_ray.py", "not slow", marks=pytest.mark.slow),
        pytest.param("across_a_link.py", "not slow", marks=pytest.mark.slow),
    ],
)
def test_on_a_real_ray(tmp_path, file, tier):
    run_isolated("-m", "pytest", HERE / file, "-m", tier, "--basetemp", tmp_path)


def test_the_namespace_would_count_rays_way_of_finding_its_address():
    program = """
import ray_nodes
from ray._common.network_utils import node_ip_address_from_perspective
node_ip_address_from_perspective("192.0.2.7:9")  # An address that is reserved for examples.
print("attempts:", ray_nodes.attempts_to_leave())
"""
    assert "attempts: 1" in run_isolated("-c", program)


def test_nothing_imports_ray_unless_asked():
    program = (
        "import sys, asyncrl; asyncrl.Learner('impala', 'CartPole-v1').learn(9, eval_interval=99); "
    )
    subprocess.run([sys.executable, "-c", program + "assert 'ray' not in sys.modules"], check=True)
