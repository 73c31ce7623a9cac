"""Each agent on a task that needs its special part. Runs are synchronous, so they repeat."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tiers import slow_on_torch
from torch import nn
from toys import Cue, OneState, read_table, train

from asyncrl import presets
from asyncrl.agents import ACER
from asyncrl.experiments import LinearInterpolationHook
from asyncrl.nn import ConcatObsAndAction
from asyncrl.optimizers import SharedAdam
from asyncrl.policies import ACERContinuousActionHead, GaussianHeadWithFixedCovariance
from asyncrl.presets import make_agent
from asyncrl.replay_buffers import EpisodicReplayBuffer

ALGORITHMS = [name for name in presets.ALGORITHMS if name not in ("dqn", "impala")]  # Tested apart.
Q_AGENTS = [name for name in ALGORITHMS if name not in ("a3c", "acer", "ppo")]


def quick_agent(algorithm, env, **options):
    own = {"acer": {"replay_start_size": 50}, "a3c": {}}.get(
        algorithm, {"target_update_interval": 50, "final_exploration_steps": 1000}
    )
    return make_agent(
        algorithm, env, **{"lr": 0.01, "t_max": 5, "hidden_sizes": [16], **own, **options}
    )


def best_score(outdir, algorithm, make_env, target, steps, synchronous=True, **options):
    agent = quick_agent(algorithm, make_env(), **options)
    evaluation = {"eval_interval": 500, "eval_n_episodes": 40, "successful_score": target}
    trainer = {"make_env": lambda *_: make_env(), "steps": steps, "synchronous": synchronous}
    train(outdir, agent=agent, envs_per_worker=2, **trainer, **evaluation)
    return max(row["mean"] for row in read_table(outdir / "scores.txt"))


@pytest.mark.parametrize("algorithm", ["acer", *Q_AGENTS])  # A3C and PPO have oracles for it.
@slow_on_torch
def test_a_time_limit_bootstraps(tmp_path, algorithm, backend):
    """Were the limit a true end, the value would settle near 2.6."""
    agent = quick_agent(algorithm, OneState(), gamma=0.9, t_max=8, backend=backend)
    options = {"make_env": lambda *_: gym.wrappers.TimeLimit(OneState(), 5), "processes": 1}
    train(tmp_path, agent=agent, steps=1000 if algorithm == "acer" else 4000, **options)
    output = agent.model(torch.ones(1, 2))
    value = output.max if algorithm in Q_AGENTS else output[-1]
    assert value.item() * agent.reward_unit == pytest.approx(10, abs=0.4)


class Hazard(OneState):
    """Each step pays 1, and ends the game with probability 0.02."""

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, self.np_random.random() < 0.02, False, {}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_defaults_give_rare_endings_their_full_weight(tmp_path, algorithm):
    """Clipping at 40 would take the Q-learners above 80; a loss per step, ACER to 20."""
    options = {"target_update_interval": 100} if algorithm in Q_AGENTS else {}
    options |= {"update_interval": 512, "epochs": 2} if algorithm == "ppo" else {}
    agent = make_agent(algorithm, Hazard(), lr=1e-3, **options)
    steps = 15_000 if algorithm == "acer" else 40_000

    def set_rate(env, agent, rate):  # It falls, so that the last value is a mean over many games.
        agent.optimizer.param_groups[0]["lr"] = rate

    hooks = {"global_step_hooks": [LinearInterpolationHook(steps, 1e-3, 0, set_rate)]}
    train(tmp_path, agent=agent, make_env=lambda *_: Hazard(), steps=steps, processes=1, **hooks)
    output = agent.model(torch.ones(1, 2))
    value = output.max if algorithm in Q_AGENTS else output[-1]
    assert value.item() * agent.reward_unit == pytest.approx(1 / (1 - 0.99 * 0.98), rel=0.25)


class Recall(Cue):
    """A cue, two blank steps, and then 1 for the action that the cue pointed at."""

    def step(self, action):
        self.t += 1
        return (
            np.zeros(2, np.float32),
            float(self.t == 4 and action == self.cue),
            self.t == 4,
            False,
            {},
        )


@pytest.mark.parametrize("algorithm", ["a3c", "acer"])
def test_memory_recalls_the_cue(tmp_path, algorithm, backend):
    assert best_score(tmp_path, algorithm, Recall, 1, 20_000, recurrent=True, backend=backend) == 1


@pytest.mark.parametrize("algorithm", ["a3c", "acer"])
def test_its_twin_without_memory_cannot(tmp_path, algorithm):
    assert best_score(tmp_path, algorithm, Recall, 1, 5000) < 0.8


class Ledge(gym.Env):
    """Action 0 ends with 0. Action 1 leads to a ledge, where 0 pays 1 and 1 costs 4."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.on_ledge = 0
        return 0, {}

    def step(self, action):
        if self.on_ledge:
            return 1, [1, -4][action], True, False, {}
        self.on_ledge = action
        return action, 0, not action, False, {}


@pytest.mark.parametrize(
    ("algorithm", "value"), [("one-step-q", 1), ("one-step-sarsa", -1.5), ("n-step-q", -1.5)]
)
def test_one_step_q_alone_values_the_ledge_as_if_it_never_slipped(tmp_path, algorithm, value):
    random_play = {"final_epsilons": [1], "final_epsilon_probs": [1]}
    agent = quick_agent(algorithm, Ledge(), lr=1e-3, gamma=1, **random_play)
    train(tmp_path, agent=agent, make_env=lambda *_: Ledge(), steps=10_000, processes=1)
    found = agent.model(torch.eye(2)).q_values[0, 1].item()
    assert found * agent.reward_unit == pytest.approx(value, abs=0.5)


class Corridor(gym.Env):
    """Five steps, whatever the actions, and then 1."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return self.t, float(self.t == 5), self.t == 5, False, {}


@pytest.mark.parametrize("algorithm", Q_AGENTS)
def test_n_step_q_alone_carries_a_reward_back_with_no_new_target(tmp_path, algorithm):
    agent = quick_agent(algorithm, Corridor(), gamma=1, target_update_interval=10**6)
    nn.init.zeros_(agent.target_model[-1][-2].weight)
    train(tmp_path, agent=agent, make_env=lambda *_: Corridor(), steps=2000, processes=1)
    first = agent.model(torch.eye(6)).q_values[0].item() * agent.reward_unit
    assert first == pytest.approx(float(algorithm == "n-step-q"), abs=0.1)


def test_replay_learns_from_too_few_steps_for_its_twin(tmp_path):
    def chance_of_the_right_action(name, **options):
        agent = quick_agent("acer", Cue(), lr=1e-3, gamma=0, normalize=False, **options)
        train(tmp_path / name, agent=agent, steps=400, processes=1)
        return agent.model(torch.eye(2))[0].probs.diagonal().mean().item()

    assert chance_of_the_right_action("replay", n_times_replay=16) > 0.95
    assert chance_of_the_right_action("twin", n_times_replay=0) < 0.8


class Mimic(Cue):
    """Pays up to 1 a step, for being near one of two members of the action space."""

    def __init__(self, space, *answers):
        super().__init__()
        self.action_space, self.answers = space, np.array(answers)

    def step(self, action):
        assert self.action_space.contains(action)
        miss = np.abs(action - self.answers[self.cue]).mean()
        obs, _, *rest = super().step(0)
        return obs, 1 - miss, *rest


BOX = spaces.Box(np.float32([[0, -1]]), np.float32([[4, 1]])), [[3, -1]], [[1, 0.5]]


@pytest.mark.parametrize(
    ("algorithm", "task", "options"),
    [
        ("a3c", (spaces.MultiDiscrete([2, 3], start=[5, -1]), [5, 1], [6, -1]), {}),
        ("a3c", (spaces.MultiBinary([2, 2]), [[0, 1], [1, 1]], [[1, 0], [1, 0]]), {}),
        ("a3c", BOX, {"backend": "compiled"}),
        ("a3c", BOX, {"backend": "torch"}),
        pytest.param("acer", BOX, {"t_max": 10}, marks=pytest.mark.slow),
        pytest.param("acer", BOX, {"t_max": 10, "recurrent": True}, marks=pytest.mark.slow),
    ],
)
def test_action_spaces(tmp_path, algorithm, task, options):
    options = {"gamma": 0, "lr": 3e-3, **options}
    assert best_score(tmp_path, algorithm, lambda: Mimic(*task), 9, 30_000, **options) >= 9


def picture(cue, shape, dtype=np.uint8, high=255):
    image = np.zeros(shape, dtype)
    image[: shape[0] // 2, : shape[1] // 2] = high * cue
    return image


PIXELS = spaces.Box(0, 255, (2, 6, 7), np.uint8)
VIEWS = {
    "discrete": (spaces.Discrete(2, start=3), lambda cue: 3 + cue),
    "dict": (
        spaces.Dict(cue=spaces.MultiBinary(1), other=spaces.Box(0, 1, (2, 2))),
        lambda cue: {"other": np.ones((2, 2)), "cue": np.int8([cue])},
    ),
    "tuple": (
        spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([2])]),
        lambda cue: (1, [cue]),
    ),
    "channels first": (PIXELS, lambda cue: picture(cue, PIXELS.shape)),
    "channels last": (
        spaces.Box(0, 255, (40, 36, 3), np.uint8),
        lambda cue: picture(cue, (40, 36, 3)),
    ),
    "floats": (spaces.Box(0, 1, (5, 5, 1), float), lambda cue: picture(cue, (5, 5, 1), float, 1)),
    "stacked": (spaces.Box(0, 255, (2, 5, 5, 3), np.uint8), lambda cue: picture(cue, (2, 5, 5, 3))),
    "grey": (spaces.Box(0, 255, (16, 16), np.uint8), lambda cue: picture(cue, (16, 16))),
    "image and number": (
        spaces.Dict(image=PIXELS, number=spaces.Discrete(2)),
        lambda cue: {"image": picture(cue, PIXELS.shape), "number": 0},
    ),
}


@pytest.mark.parametrize("algorithm", ["a3c", "acer", "one-step-q"])
@pytest.mark.parametrize("view", VIEWS)
def test_observation_spaces(tmp_path, algorithm, view):
    space, show = VIEWS[view]

    def make_env():
        return gym.wrappers.TransformObservation(Cue(), lambda x: show(int(x.argmax())), space)

    assert best_score(tmp_path, algorithm, make_env, 10, 20_000, lr=1e-3, gamma=0) == 10


def test_normalisation_finds_a_cue_that_is_lost_in_its_offset(tmp_path):
    def make_env():
        space = spaces.Box(-np.inf, np.inf, (2,))
        return gym.wrappers.TransformObservation(Cue(), lambda x: 500 + x / 10, space)

    assert best_score(tmp_path / "with", "a3c", make_env, 10, 3000, gamma=0) == 10
    assert best_score(tmp_path / "raw", "a3c", make_env, 10, 3000, normalize=False, gamma=0) < 7


@pytest.mark.slow
def test_acer_on_pendulum_with_a_fixed_variance_and_the_trust_region(tmp_path):
    """The torque is charged dearly, so the mean, which starts at 1.5, has to come down to 0."""

    class Thrifty(gym.Wrapper):
        def step(self, action):
            obs, reward, *rest = self.env.step(action)
            return obs, reward / 100 - action.item() ** 2, *rest

    mean = nn.Linear(3, 1)
    nn.init.zeros_(mean.weight), nn.init.constant_(mean.bias, 1.5)
    pi = nn.Sequential(mean, GaussianHeadWithFixedCovariance(0.3))
    advantage = nn.Sequential(ConcatObsAndAction(), nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
    model = ACERContinuousActionHead(pi, nn.Linear(3, 1), advantage)
    options = {"n_times_replay": 4, "replay_start_size": 200}
    # The policy moves no faster than its average follows, and at 0.99 that outlasts this run.
    options["trust_region_alpha"] = 0.9
    agent = ACER(
        model, SharedAdam(model.parameters(), 5e-3), 20, 0.5, EpisodicReplayBuffer(), **options
    )
    train(
        tmp_path,
        agent=agent,
        make_env=lambda *_: Thrifty(gym.make("Pendulum-v1")),
        steps=4000,
        processes=1,
    )
    hanging = torch.tensor([-1.0, 0, 0])
    assert abs(mean(hanging).item()) < 0.4
    assert not agent.updates_dropped
    assert abs(agent.shared_average_model.pi(hanging).mean.item()) < 0.4


@pytest.mark.parametrize(
    ("algorithm", "actions", "message"),
    [
        ("n-step-q", BOX[0], "Use A3C or ACER"),
        ("acer", spaces.MultiBinary(2), "Use A3C"),
        ("acer", spaces.Dict(a=spaces.Discrete(2)), "Use A3C"),
        ("n-step-q", spaces.Tuple([spaces.Discrete(2)]), "Use A3C"),
        ("a3c", spaces.Dict(a=spaces.Discrete(2), b=spaces.Text(3)), "ActionWrapper"),
    ],
)
def test_an_agent_that_cannot_serve_a_space_names_one_that_can(
    tmp_path, algorithm, actions, message
):
    with pytest.raises(ValueError, match=message):
        make_agent(algorithm, Mimic(actions))
    if algorithm != "a3c":
        with pytest.raises(ValueError, match=message):
            train(tmp_path, agent=make_agent(algorithm, Cue()), make_env=lambda *_: Mimic(actions))
