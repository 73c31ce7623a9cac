import tracemalloc

import pytest

from asyncrl.__main__ import main


def test_plot_reads_many_games_in_little_memory(tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "scores.txt").write_text("steps\tmean\n10\t1\n")
    command = ["plot", str(tmp_path), "--out", str(tmp_path / "curve.png")]
    main(command)  # Imports are not what is measured.
    rows = "".join(f"{10 * n},{n / 100},0,{n % 7}.0,10\n" for n in range(200_000))
    (tmp_path / "episodes.csv").write_text(f"step,elapsed,worker,score,length\n{rows}1,x,0,1,1\n5,")
    tracemalloc.start()
    try:
        main([*command, "--y", "training"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * 200_000  # A game's five numbers take 40 bytes.
