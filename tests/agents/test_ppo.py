"""PPO's updates against the paper's formulas, written out the slow way, and what it learns."""

import copy
import itertools
import logging
import math
import multiprocessing
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from toys import Cue, heads, mlp, play, train, weights

from asyncrl import presets
from asyncrl.agents import PPO
from asyncrl.episodes import Steps
from asyncrl.experiments import train_agent_with_evaluation
from asyncrl.memory.board import Board
from asyncrl.nn import Branched, RecurrentSequential
from asyncrl.optimizers import SharedAdam, SharedRMSpropEpsInsideSqrt
from asyncrl.policies import GaussianHeadWithDiagonalCovariance
from asyncrl.utils import set_random_seed

GAMMA, LAMBDA, EPS, LR = 0.9, 0.8, 0.05, 0.3
EPISODES = [(4, "done"), (2, "reset"), (6, None)]  # The last is cut off by the batch's end.
SETTINGS = {"gamma": GAMMA, "lambd": LAMBDA, "clip_eps": EPS, "value_func_coef": 0.7}
SETTINGS |= {"entropy_coef": 0.1, "update_interval": 12, "minibatch_size": 4, "epochs": 3}


def make_ppo(model=None, lr=0.01, **options):
    model = model or mlp()
    return PPO(model, SharedAdam(model.parameters(), lr=lr), **options)


def make_model(kind):
    if kind == "recurrent":
        return RecurrentSequential(nn.LSTM(3, 8), heads(8, 4))
    gaussian = nn.Sequential(nn.Linear(3, 4), GaussianHeadWithDiagonalCovariance())
    return Branched(gaussian, nn.Linear(3, 1)) if kind == "gaussian" else mlp(3, 4)


def run_slowly(model, step, memory):
    """The log-probability, the entropy, the value and the next memory."""
    x = torch.tensor(step["obs"]).double()[None]
    if isinstance(model, RecurrentSequential):
        x, memory = model[0](x, memory)
        model = model[1]
    policy, value = model(x)
    if "action" not in step:
        return value[0, 0].item()
    if "legal" not in step:
        log_prob = policy.log_prob(torch.tensor(step["action"])[None])[0]
        return log_prob, policy.entropy()[0], value[0, 0], memory
    p = policy.probs[0] / policy.probs[0][step["legal"]].sum()
    legal = p[step["legal"]]
    return p[step["action"]].log(), -legal @ legal.log(), value[0, 0], memory


def add_targets(model, episode, last_obs, end):
    memory = None
    for step in episode:
        step["memory"] = memory
        with torch.no_grad():
            step["log_prob"], _, step["value"], memory = run_slowly(model, step, memory)
    values = [float(step["value"]) for step in episode]
    values.append(0 if end == "done" else run_slowly(model, {"obs": last_obs}, memory))
    deltas = [x["reward"] + GAMMA * values[t + 1] - values[t] for t, x in enumerate(episode)]
    for t, step in enumerate(episode):
        step["advantage"] = sum((GAMMA * LAMBDA) ** k * x for k, x in enumerate(deltas[t:]))
        step["return"] = step["advantage"] + values[t]


def learn_slowly(model, sequences, orders, options):
    """Returns how many steps' ratios, and how many values, were clipped."""
    optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=LR, eps=1)
    advantages, clipped = [x["advantage"] for steps in sequences for x in steps], [0, 0]
    shift, scale = np.mean(advantages), np.std(advantages, ddof=1)
    for chosen in (x for order in orders for x in np.array_split(order, 3)):
        losses = []
        for steps in (sequences[i] for i in chosen):
            memory = steps[0]["memory"]
            for step in steps:
                log_prob, entropy, value, memory = run_slowly(model, step, memory)
                ratio, advantage = (log_prob - step["log_prob"]).exp(), step["advantage"]
                if options.get("standardize_advantages", True):
                    advantage = (advantage - shift) / scale
                bound = 1 + math.copysign(EPS, advantage)
                is_clipped = bound * advantage < ratio * advantage
                limit, error = options.get("clip_eps_vf", math.inf), (value - step["return"]) ** 2
                near = min(max(value, step["value"] - limit), step["value"] + limit)
                is_held = (near - step["return"]) ** 2 > error
                losses.append(0.7 * error * (not is_held) - 0.1 * entropy)
                losses[-1] -= ratio * advantage * (not is_clipped)
                clipped = [clipped[0] + is_clipped, clipped[1] + is_held]
        optimizer.zero_grad()
        (sum(losses) / len(losses)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), options.get("max_grad_norm", math.inf))
        optimizer.step()
    return clipped


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("plain", {"max_grad_norm": 0.5}),
        ("masked", {"standardize_advantages": False}),
        ("gaussian", {"clip_eps_vf": 0.05}),
        ("recurrent", {"recurrent": True, "max_recurrent_sequence_len": 3}),
        ("masked", {"phi": lambda obs: obs + 0}),
        ("batched", {}),
    ],
)
def test_a_batch_follows_algorithm_1(backend, kind, options, monkeypatch):
    model, rng = make_model(kind), np.random.default_rng(0)
    exact, orders, steps, sequences = copy.deepcopy(model).double(), [], [], []
    monkeypatch.setattr(
        np.random, "permutation", lambda n: orders.append(rng.permutation(n)) or orders[-1]
    )
    optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=LR, eps=1)
    agent = PPO(model, optimizer, backend=backend, **SETTINGS, **options)
    for length, end in EPISODES:
        seen, episode = rng.normal(size=(length + 1, 3)).astype(np.float32), []
        for t in range(length):
            episode.append(step := {"obs": seen[t], "reward": rng.normal()})
            if kind in ("masked", "recurrent", "batched"):
                step["legal"] = rng.permutation([True, True, False, t % 2 == 0])
            result = step["reward"], *(t == length - 1 and end == x for x in ("done", "reset"))
            if kind == "batched":
                (step["action"],) = agent.batch_act(seen[t][None], step["legal"][None])
                agent.batch_observe(Steps(*(np.array([x]) for x in (0, seen[t + 1], *result))))
            else:
                step["action"] = agent.act(seen[t], {"action_mask": step.get("legal")})
                agent.observe(seen[t + 1], *result)
        add_targets(exact, episode, seen[-1], end)
        size = options.get("max_recurrent_sequence_len", 1)
        sequences += [episode[t : t + size] for t in range(0, length, size)]
        steps += episode

    ratios, values = learn_slowly(exact, sequences, orders, options)
    assert (len(orders), agent.updates_made, agent.backend) == (3, 9, backend)
    assert ratios > 0
    assert values > 0 or "clip_eps_vf" not in options
    for got, wanted in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(got, wanted.float(), atol=2e-5, rtol=1e-4)


def test_both_backends_report_the_same_statistics():
    found = []
    for backend in ("compiled", "torch"):
        set_random_seed(0)
        agent = make_ppo(backend=backend, clip_eps_vf=0.1, **SETTINGS)
        agent.sampled_statistics = type(agent.sampled_statistics)()
        play(agent, 24)
        found.append(agent.sampled_statistics.take_means())
    assert found[0].keys() == set(PPO.progress_columns)
    assert found[0] == pytest.approx(found[1], rel=1e-3, abs=1e-6)
    assert found[0]["kl"] > 0
    assert 0 < found[0]["clip_fraction"] < 1


def test_the_epochs_end_at_the_first_minibatch_beyond_target_kl():
    class Spy(PPO):
        def _record(self, statistics, *others):
            divergences.append(statistics["kl"])
            super()._record(statistics, *others)

    model, divergences = mlp(), []
    optimizer = SharedAdam(model.parameters(), lr=0.003)
    agent = Spy(model, optimizer, update_interval=32, minibatch_size=16, epochs=50, target_kl=0.005)
    for _ in range(32):
        agent.observe(obs := np.ones(2, np.float32), agent.act(obs), True, False)
    assert 3 < len(divergences) < 100
    assert max(divergences[:-1]) <= 0.005 < divergences[-1]


def test_clipping_keeps_it_from_settling_on_a_lucky_arm():
    def chance_of_the_best(clip_eps):
        """In 16 bandits of 16 arms, where noise often hides that arm 0 pays 1 more."""
        set_random_seed(0)
        model, states = heads(16, 16), np.tile(np.eye(16, dtype=np.float32), (16, 1))
        sizes = {"update_interval": 256, "minibatch_size": 256, "epochs": 30}
        agent = make_ppo(model, 0.1, clip_eps=clip_eps, entropy_coef=0, **sizes)
        agent.env_count, ends = 256, np.ones(256, bool)
        for _ in range(50):
            rewards = (agent.batch_act(states) == 0) + np.random.normal(size=256)
            agent.batch_observe(Steps(np.arange(256), states, rewards, ends, ~ends))
        return model(torch.tensor(states))[0].probs[:, 0].mean().item()

    assert chance_of_the_best(0.2) > 0.8
    assert chance_of_the_best(1e9) < 0.6


class Errand(gym.Env):
    """A cue shows once. Two steps later it names the tool and the force, and tool 2 is illegal."""

    observation_space = gym.spaces.Dict(cue=gym.spaces.Discrete(3), t=gym.spaces.Discrete(4))
    action_space = gym.spaces.Dict(force=gym.spaces.Box(-1, 1, (1,)), tool=gym.spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return {"cue": self.cue, "t": 0}, {"action_mask": {"tool": [1, 1, 0]}}

    def step(self, action):
        assert action["tool"] != 2
        self.t += 1
        hits = (action["tool"] == self.cue) + float((action["force"][0] > 0) == self.cue)
        info = {"action_mask": {"tool": [1, 1, 0]}}
        return {"cue": 2, "t": self.t}, hits * (self.t == 3), self.t == 3, False, info


def test_it_learns_with_memory_masks_and_hybrid_actions_together(tmp_path):
    options = {"recurrent": True, "hidden_sizes": [16], "update_interval": 128, "epochs": 4}
    agent = presets.make_agent("ppo", Errand(), lr=0.01, **options)
    _, history = train_agent_with_evaluation(agent, Errand(), 3000, None, 30, 3000, tmp_path)
    assert agent.backend == "compiled"
    assert history[-1]["eval_score"] > 1.8  # Without memory, 1 is the most.


@pytest.mark.parametrize(("workers", "envs"), [(1, 4), (2, 1), (2, 4)])
def test_the_batch_does_not_grow_with_workers_or_envs(tmp_path, workers, envs):
    def run(name):
        set_random_seed(0)
        agent = make_ppo(update_interval=64, minibatch_size=1000, epochs=3)
        counts = {"processes": workers, "envs_per_worker": envs, "synchronous": True}
        train(tmp_path / name, agent=agent, steps=640, random_seeds=range(workers), **counts)
        # One minibatch holds a whole batch, so the updates count the batches.
        assert agent.optimizer.state_dict()["state"][0]["step"] == 10 * 3
        return weights(agent)

    first = run("first")
    assert envs == 1 or workers == 1 or torch.equal(run("again"), first)


@pytest.mark.parametrize(("age", "is_used"), [(16, True), (17, False)])
def test_a_worker_learns_from_anothers_share_until_that_is_old(age, is_used):
    first, second = (make_ppo(update_interval=8, epochs=2) for _ in range(2))
    first.prepare_for_workers()
    second._board = first._board  # As in one run, but with weights of its own.
    before = second.model[0].weight.detach().clone()
    for index, agent in enumerate([first, second]):
        agent.process_idx, agent.worker_count, agent.run_step = index, 2, 100 + index * age
        play(agent, 4, np.eye(2, dtype=np.float32)[index])
    # An input's weights move only by steps in which it is not 0.
    assert (second.model[0].weight != before).any(0).tolist() == [is_used, True]


def test_a_board_gives_only_whole_payloads():
    board, payloads = Board(), [bytes([i]) * 100_000 * i for i in (1, 2, 3)]

    def post_for_ever():
        for payload in itertools.cycle(payloads):
            board.post(1, payload)
            time.sleep(0.0001)

    (writer := multiprocessing.get_context("fork").Process(target=post_for_ever)).start()
    try:
        found = set(itertools.islice(filter(None, iter(lambda: board.read(1), 0)), 2000))
    finally:
        writer.kill()
        writer.join()
    assert found <= set(payloads)
    assert board.read(0) is board.read(2) is copy.deepcopy(board).read(1) is None


@pytest.mark.parametrize("source", ["reward", "observation"])
def test_a_nan_costs_one_rollout_and_not_the_batch(backend, source, caplog):
    agent = make_ppo(update_interval=12, minibatch_size=6, epochs=2, t_max=4, backend=backend)
    play(agent, 5)
    obs = np.array([1, math.nan if source == "observation" else 1], np.float32)
    with caplog.at_level(logging.WARNING):
        play(agent, 1, obs, reward=math.nan if source == "reward" else 1)
        play(agent, 10)
    assert f"non-finite {source}" in caplog.text
    assert (agent.updates_dropped, agent.updates_made) == (1, 4)
    assert weights(agent).isfinite().all()


def test_observations_may_differ_in_size(backend):
    agent = make_ppo(update_interval=8, phi=lambda obs: obs.mean(0), backend=backend)
    before = weights(agent)
    for rows in range(1, 9):
        play(agent, 1, np.ones((rows, 2), np.float32))
    assert not torch.equal(weights(agent), before)


@pytest.mark.parametrize("recurrent", [False, True])
def test_it_learns_from_a_vector_env(tmp_path, recurrent):
    options = {"hidden_sizes": [16], "update_interval": 128, "epochs": 4, "recurrent": recurrent}
    agent = presets.make_agent("ppo", Cue(), lr=0.01, gamma=0.5, **options)
    envs = gym.vector.SyncVectorEnv([Cue] * 8)
    _, history = train_agent_with_evaluation(
        agent, envs, 1200, None, 5, 1200, tmp_path, eval_env=Cue()
    )
    assert history[-1]["eval_score"] > 9
    assert agent.updates_made == 1200 // 128 * 4 * 2


def test_a_run_too_short_for_one_batch_says_so(tmp_path, caplog):
    train_agent_with_evaluation(make_ppo(), Cue(), 100, None, 1, 1000, tmp_path)
    assert "PPO made no update" in caplog.text


class Queue(gym.Env):
    observation_space = gym.spaces.Sequence(gym.spaces.Discrete(3), stack=True)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return np.zeros(self.np_random.integers(1, 5), int), float(action), False, False, {}


def test_envs_whose_observations_cannot_be_stacked_play_in_turn(tmp_path):
    model = heads(1, 2)
    optimizer, sizes = SharedAdam(model.parameters(), 0.01), lambda obs: np.float32([len(obs)])
    agent = PPO(model, optimizer, phi=sizes, update_interval=64, gamma=0)
    train(tmp_path, agent=agent, make_env=lambda *_: Queue(), steps=640, envs_per_worker=2)
    assert model(torch.ones(1, 1))[0].probs[0, 1] > 0.8
