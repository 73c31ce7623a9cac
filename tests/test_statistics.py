"""Estimates and their intervals, against rliable 1.2.0, slow oracles and simulated scores."""

import functools

import numpy as np
import pytest
from ale_py import roms

from asyncrl.study.reporting import atari, statistics

X = np.array([[3, 1, 3, 2, 3, 4, -1], [7, 5, 9, 7, 4, 3, 3], [8, 7, 8, 10, 9, 8, 5]]) / 10
Y = np.array([[2, 2, 1, -1, 0, 2, 2], [3, 6, 6, 5, 8, 8, 6], [8, 2, 7, 5, 5, 6, 7]]) / 10


@pytest.mark.parametrize(
    ("freedom", "tabled"), [(1, 12.706), (4, 2.776), (99, 1.984), (10**4, 1.96)]
)
def test_students_t_matches_the_table(freedom, tabled):
    assert statistics.student_quantile(freedom) == pytest.approx(tabled, abs=1e-3)


def test_the_estimates_equal_rliables():
    """From its aggregate_iqm, probability_of_improvement and get_interval_estimates."""
    for scores, iqm, ends in [(X, 0.509090909, (0.409, 0.618)), (Y, 0.436363636, (0.345, 0.527))]:
        assert statistics.iqm_interval(scores).value == pytest.approx(iqm)
        assert statistics.bootstrap_iqm(scores)[1:] == pytest.approx(ends, abs=0.01)
    assert statistics.improvement_interval(X, Y).value == pytest.approx(0.659863946)


@pytest.mark.parametrize(("envs", "seeds"), [(1, 1), (2, 1), (1, 5), (2, 3), (3, 5), (4, 10)])
def test_the_iqm_drops_a_quarter_at_each_end(envs, seeds):
    scores = np.random.default_rng(0).normal(size=(envs, seeds))
    middle = sorted(scores.flat)
    for _ in range(scores.size // 4):
        middle = middle[1:-1]
    assert statistics.interquartile_mean(scores) == pytest.approx(sum(middle) / len(middle))


def test_an_env_with_more_seeds_weighs_no_more():
    first, second = np.random.default_rng(0).normal(size=(2, 4))
    more = statistics.interquartile_mean([np.tile(first, 3), second])
    assert more == pytest.approx(statistics.interquartile_mean([first, second]))


@pytest.mark.parametrize(("seeds", "is_clear"), [(1, False), (2, False), (3, False), (4, True)])
def test_a_clean_sweep_is_clear_only_if_chance_seldom_gives_one(seeds, is_clear):
    """For 3 seeds each, that is 2 of the 20 orders; for 4, it is 2 of 70."""
    scores = np.arange(seeds)
    found = statistics.improvement_interval([scores + 100], [scores])
    assert (found.value, found.low > 0.5) == (1, is_clear)


CENTRES = np.array([[0.3], [0.5], [0.6]])
SHAPES = {
    "normal": lambda random, n: random.normal(CENTRES, CENTRES / 3, (3, n)),
    "skewed": lambda random, n: CENTRES * random.lognormal(0, 0.6, (3, n)),
    "apart": lambda random, n: random.normal([[0], [1]], [[0.03], [0.2]], (2, n)),
    "failing": lambda random, n: random.normal(0.9 - 0.8 * (random.random((3, n)) < 0.2), 0.05),
}


def coverage(shape, seeds, trials):
    """Of the mean, the IQM, the chance of improvement, and the plain bootstrap's IQM."""
    draw = functools.partial(SHAPES[shape], np.random.default_rng(seeds))
    many = draw(100_000)
    iqm = np.sort(many, None)[many.size // 4 : -many.size // 4].mean()
    truths = many[0].mean(), iqm, (draw(100_000) + 0.1 > many).mean(), iqm
    hits = []
    for _ in range(trials):
        found = [
            statistics.mean_interval((x := draw(seeds))[0]),
            statistics.iqm_interval(x),
            statistics.improvement_interval(draw(seeds) + 0.1, x),
            statistics.bootstrap_iqm(x),
        ]
        hits.append([x.low <= truth <= x.high for x, truth in zip(found, truths, strict=True)])
    return np.mean(hits, 0)


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_intervals_cover_the_truth_as_often_as_they_claim(seeds, monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLES", 200)
    assert coverage("normal", seeds, 400)[:3] == pytest.approx([0.955] * 3, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_coverage_on_harder_scores(shape, monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLES", 500)
    found = np.array([coverage(shape, seeds, 1000) for seeds in (3, 5, 10)]).T
    print(shape, *np.round(100 * found))
    assert found[1:3].min() > 0.87


def test_atari_has_57_games_and_the_index_of_known_scores():
    assert len(atari.SCORES.keys() & roms.get_all_rom_ids()) == 57
    cleanrl_ppo = dict(zip(atari.ATARI_5, [24_938, -8.6, 5_443, 14_009, 16_431], strict=True))
    assert atari.atari_5(cleanrl_ppo) == pytest.approx(74, abs=0.5)
    assert atari.atari_5({game: atari.SCORES[game][0] - 1 for game in atari.ATARI_5}) == 0
    assert np.isnan(atari.atari_5({"qbert": 1}))
