import subprocess
import sys
from pathlib import Path


def test_a_short_soak():
    script = Path(__file__).parents[2] / "scripts/soak.py"
    result = subprocess.run(
        [sys.executable, script, "--faults", "15"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("15 faults: 0 hangs, 0 orphans")
