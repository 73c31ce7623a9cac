"""One worker repeats a seed bit for bit, so most of these cannot fail by chance."""

import pytest
from parallel_games import Aim, Meet, Nim, Recall

from asyncrl import presets
from asyncrl.multiagent import Independent, Team, ZeroSum, evaluate, train_async

QUICK = {
    "a3c": {"lr": 5e-3},
    "acer": {"lr": 3e-3, "replay_start_size": 50, "n_times_replay": 1},
    "n-step-q": {"lr": 5e-3, "final_exploration_steps": 500, "target_update_interval": 50},
    "dqn": {"lr": 5e-3, "final_exploration_steps": 500, "replay_start_size": 50},
}
QUICK["impala"] = QUICK["a3c"]


def quick(algorithm, **more):
    settings = {"hidden_sizes": [32], **QUICK[algorithm], **more}
    return lambda spaces: presets.make_agent(algorithm, spaces, **settings)


def train(folder, game, players, steps, processes=1, **options):
    options = {"steps": steps, "eval_interval": None, **options}
    return train_async(folder, processes, lambda index, test: game(), players, **options)


@pytest.mark.parametrize("pair", [("a3c", "n-step-q"), ("dqn", "acer"), ("impala", "a3c")])
def test_independent_learners_solve_a_coordination_game(tmp_path, pair):
    players = Independent(Meet(), dict(zip("ab", map(quick, pair), strict=True)))
    train(tmp_path, Meet, players, 1200)
    assert [x["mean"] for x in evaluate(Meet(), players, 20).values()] == [4, 4]


@pytest.mark.parametrize(("algorithm", "processes"), [("a3c", 1), ("dqn", 2)])
def test_a_zero_sum_pair_beats_random_players(tmp_path, algorithm, processes):
    players = train(tmp_path, Nim, ZeroSum(Nim(), quick(algorithm)), 2000, processes)
    for player, other in ["ab", "ba"]:  # A random player's mean is 0.
        assert evaluate(Nim(), players, 200, random_players=[other])[player]["mean"] > 0.3


def test_each_teammate_has_its_own_memory(tmp_path):
    env = Recall("abc")
    team = Team(env, quick("a3c", recurrent=True, t_max=2))
    train(tmp_path, lambda: Recall("abc"), team, 1500, envs_per_worker=2)
    assert [x["mean"] for x in evaluate(env, team, 30).values()] == [1, 1, 1]


def test_teammates_fill_one_replay_with_episodes_of_their_own(tmp_path):
    team = Team(Recall(), quick("dqn", num_steps=3, replay_start_size=400))
    buffer = train(tmp_path, Recall, team, 100, processes=2).members["team"].replay_buffer
    batch = buffer.sample(200)
    assert len(buffer) in (196, 200)  # Both workers may stop in the middle of a game.
    assert set(batch.lengths[batch.states == 2]) == {1}
    assert batch.terminal.all()


def test_box_actions_are_learned_within_their_bounds(tmp_path):
    def naf(spaces):
        return presets.make_agent("dqn", spaces, hidden_sizes=[32], lr=5e-3, replay_start_size=50)

    players = Independent(Aim(), {"a": quick("a3c"), "b": naf}, see_last_actions=True)
    train(tmp_path, Aim, players, 500)
    assert all(x["mean"] > -0.2 for x in evaluate(Aim(), players, 1).values())
