"""Gymnasium's vector envs, in each autoreset mode."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as vector_wrappers
from toys import Cue, Idle, Journal, make_agent, read_table, score_steps, train

from asyncrl import Learner
from asyncrl.experiments import eval_performance, train_agent_with_evaluation
from asyncrl.experiments.workers.vector_player import VectorPlayer
from asyncrl.presets import make_agent as default_agent
from asyncrl.vector_envs import info_of

modes = pytest.mark.parametrize("mode", AutoresetMode)


class Count(gym.Env):
    """It shows its time. Games of an odd length end, and the others are cut off."""

    observation_space = spaces.Dict(time=spaces.Box(0, 9, (1,)))
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._show()

    def step(self, action):
        assert action == 5 + self.t % 3
        self.t += 1
        obs, info = self._show()
        is_over, is_odd = self.t == self.length, self.length % 2 == 1
        return obs, 10.0, is_over and is_odd, is_over and not is_odd, info | {"is_success": is_odd}

    def _show(self):
        return {"time": np.float32([self.t])}, {"action_mask": np.arange(3) == self.t % 3}


def counts(mode, lengths=(2, 3, 4), kind=SyncVectorEnv):
    return kind([functools.partial(Count, x) for x in lengths], copy=False, autoreset_mode=mode)


@modes
@pytest.mark.parametrize("lengths", [(2, 3, 4), (2, 2)])
def test_each_mode_gives_the_steps_that_single_envs_would(mode, lengths):
    player = VectorPlayer(vector_wrappers.ClipReward(counts(mode, lengths), 0, 1), None)
    player.reset(0)
    seen, games = [[] for _ in lengths], set()
    for _ in range(20):
        before, (steps, ended) = player.observations, player.step(player.legal.argmax(1))
        for row, env in enumerate(steps.envs):
            times = before["time"][row, 0], steps.observations["time"][row, 0]
            legal = player.info_after(steps, row)["action_mask"].argmax()
            seen[env].append((*times, legal, steps.rewards[row], steps.done[row], steps.reset[row]))
        games |= {game for game, _ in ended.values()}
    for n, steps in zip(lengths, seen, strict=True):
        ends = [(False, False)] * (n - 1) + [(n % 2 == 1, n % 2 == 0)]
        game = [(t, t + 1, (t + 1) % 3, 1, *ends[t]) for t in range(n)]
        assert steps[:12] == game * (12 // n)
    assert games == {(10 * n, n, n % 2 == 0, n % 2 == 1) for n in lengths}  # Scores are raw.


@modes
def test_steps_hooks_and_evaluations_keep_their_promises(mode, tmp_path):
    journal, agent = Journal(tmp_path / "journal"), default_agent("a3c", counts(mode))

    def make_env(index, test):
        return vector_wrappers.ClipReward(counts(mode), 0, 1)

    def hook(env, agent, step):
        journal.add(step, int(agent.last_step.done or agent.last_step.reset))

    options = {"make_env": make_env, "global_step_hooks": [hook], "eval_interval": 100}
    train(tmp_path / "run", agent=agent, steps=301, **options)
    steps, ends = np.array(journal.read(), int).T
    assert sorted(steps) == list(range(1, 302))
    assert score_steps(tmp_path / "run") == [100, 200, 300]
    assert {row["mean"] for row in read_table(tmp_path / "run/scores.txt")} == {20}
    games = read_table(tmp_path / "run/episodes.csv")
    assert sorted(row["step"] for row in games) == sorted(steps[ends == 1])
    assert all(row["score"] == 10 * row["length"] for row in games)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("a3c", {"t_max": 2, "lr": 0.01}),
        ("a3c", {"t_max": 5, "lr": 0.01, "recurrent": True}),
        ("acer", {"t_max": 5, "lr": 0.01, "n_times_replay": 0}),
        ("impala", {"t_max": 5, "lr": 0.01}),
        ("one-step-sarsa", {"lr": 0.01}),
        ("dqn", {"replay_start_size": 100, "update_interval": 8}),
    ],
)
def test_every_kind_of_agent_learns_on_one(algorithm, settings, tmp_path):
    """A step that was paired with another env's action would teach nothing."""
    agent = default_agent(algorithm, Cue(), gamma=0.5, hidden_sizes=[16], **settings)
    env = SyncVectorEnv([Cue] * 4)
    train_agent_with_evaluation(agent, env, 1500, None, None, None, tmp_path)
    assert eval_performance(env, agent, None, 20)["mean"] > 9


class Mixed(gym.Env):
    observation_space = spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiDiscrete([2, 3])])

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 1.0, False, False, {}


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([[2], [3]], start=[[1], [-1]]),
        spaces.MultiBinary(2),
        spaces.Box(0.1, 0.2, (2, 2)),
        spaces.Dict(a=spaces.Discrete(2, start=3), b=spaces.Box(0, 1, (2,))),
    ],
)
def test_actions_are_members_of_any_space(space, tmp_path):
    env = SyncVectorEnv([lambda: Mixed(space)] * 3)
    agent = default_agent("a3c", env, t_max=4)
    train_agent_with_evaluation(agent, env, 24, None, None, None, tmp_path)
    assert agent.updates_made == 2


def test_the_envs_of_other_processes_are_asked_for_their_masks():
    class Asked(Count):
        def _show(self):
            return super()._show()[0], {}

        def action_masks(self):
            return super()._show()[1]["action_mask"]

    env = AsyncVectorEnv([lambda: Asked(3), lambda: Asked(2)], autoreset_mode="SameStep")
    try:
        assert eval_performance(env, default_agent("a3c", env), None, 2)["mean"] == 30
    finally:
        env.close()


class Board(gym.Env):
    """One move is legal at a time. Its last step leaves the board, where nothing can be asked."""

    action_space = spaces.Discrete(3)

    def __init__(self, length, says):
        self.length, self.says = length, says
        shown = {"action_mask": spaces.MultiBinary(3)} if says == "observation" else {}
        self.observation_space = spaces.Dict(place=spaces.Discrete(length + 3), **shown)
        if says == "action_masks":
            self.action_masks = lambda: np.arange(3) == self.moves[self.t]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.moves = 0, self.np_random.integers(3, size=self.length)
        if self.says == "legal_actions":
            self.legal_actions = lambda: [self.moves[self.t]]
        return self._show(), {}

    def step(self, action):
        assert action == self.moves[self.t]
        self.t += 1
        return self._show(), 10.0, self.t == self.length, False, {}

    def _show(self):
        mask = np.isin(range(3), self.moves[self.t : self.t + 1])
        shown = {"action_mask": mask} if self.says == "observation" else {}
        return {"place": self.t if self.t < self.length else 99, **shown}


def boards(says, kind=SyncVectorEnv, **options):
    def make(length):
        env = Board(length, says)
        env.observation_space = Board(4, says).observation_space
        return gym.wrappers.ClipReward(env, 0, 1)

    return kind([functools.partial(make, x) for x in (4, 2, 3)], **options)


@modes
@pytest.mark.parametrize("says", ["observation", "action_masks", "legal_actions"])
def test_masks_ends_and_scores_are_read_as_a_single_envs(mode, says, tmp_path):
    env, other = (gym.vector.VectorWrapper(boards(says, autoreset_mode=mode)) for _ in range(2))
    agent = default_agent("a3c", env, t_max=4)
    train_agent_with_evaluation(agent, env, 30, None, None, None, tmp_path)
    assert {row["score"] for row in read_table(tmp_path / "episodes.csv")} == {20, 30, 40}
    assert eval_performance(other, agent, None, 3)["mean"] == 40


def test_the_other_envs_of_an_evaluation_take_legal_hybrid_actions():
    class Tools(Board):
        action_space = spaces.Dict(aim=spaces.Box(0, 1, (2,)), tool=spaces.Discrete(3, start=1))

        def step(self, action):
            return super().step(action["tool"] - 1)

    env = gym.vector.VectorWrapper(SyncVectorEnv([lambda: Tools(5, "action_masks")] * 3))
    assert eval_performance(env, default_agent("a3c", env), None, 2)["mean"] == 50


def test_a_learner_scores_the_own_rewards_of_other_processes():
    learner = Learner("a3c", lambda: boards("observation", AsyncVectorEnv))
    assert learner.evaluate(2)["mean"] == 40


def test_an_info_may_be_about_the_whole_simulator():
    infos = {"lives": np.arange(3), "size": np.ones(2), "names": ["a"], "fps": 30, 7: [4, 5, 6]}
    assert info_of(infos, 2) == {"lives": 2, 7: 6}


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("CartPole-v1", {"num_envs": 0}, "num_envs"),
        ("CartPole-v1", {"vectorization_mode": "async"}, "give num_envs too"),
        ("Pong", {"num_envs": 2}, "Set envs_per_worker"),
        (gym.vector.VectorEnv, {}, "has no single_observation_space"),
    ],
)
def test_a_vector_env_that_cannot_be_made_is_explained(env, arguments, message):
    with pytest.raises(ValueError, match=message):
        Learner("a3c", env, env_args=arguments)


def test_an_id_with_num_envs_trains_resumes_and_plays(tmp_path):
    learner = Learner("a3c", "CartPole-v1", outdir=tmp_path, env_args={"num_envs": 16})
    learner.learn(20_000, workers=1, eval_interval=20_000, eval_episodes=2)
    (learner := Learner.load(tmp_path)).learn(20_000)
    assert read_table(tmp_path / "episodes.csv")[-1]["step"] > 39_000
    assert learner.evaluate(5)["mean"] > 60  # A random policy lasts 22 steps.


def test_a_learner_copies_a_vector_env(tmp_path):
    Learner("a3c", SyncVectorEnv([Cue] * 2), outdir=tmp_path).learn(200, workers=1)
    assert len(read_table(tmp_path / "episodes.csv")) == 20


def undeclared(*_):
    env = SyncVectorEnv([Cue] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    hidden = gym.vector.VectorEnv()
    vars(hidden).update(vars(env), step=env.step, reset=env.reset, metadata={})
    del hidden.autoreset_mode
    return hidden


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"envs_per_worker": 2}, "envs_per_worker is 2, but .* set its num_envs"),
        ({"max_episode_len": 5}, "max_episode_len is 5, but"),
        ({"synchronous": True}, "synchronous is True, but"),
        ({"make_env": lambda *_: vector_wrappers.DictInfoToList(SyncVectorEnv([Cue]))}, "a list"),
        ({"agent": Idle()}, "Idle must finish a step in one env"),
        ({"make_env": undeclared}, r"Say when it does, in its metadata\['autoreset_mode'\]"),
        (
            {"make_env": lambda *_: vector_wrappers.NormalizeObservation(SyncVectorEnv([Cue]))},
            "would not be saved",
        ),
    ],
)
def test_what_a_vector_env_cannot_do_is_refused(options, message, tmp_path):
    options = {"make_env": lambda *_: SyncVectorEnv([Cue] * 2), "agent": make_agent(), **options}
    with pytest.raises(Exception, match=message):
        train(tmp_path, processes=1, **options)
