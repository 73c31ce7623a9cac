import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, Tuple
from tiers import slow_on_torch
from torch import nn
from toys import Catch, Cue, OneState, heads, make_agent, train

from asyncrl.experiments import eval_performance
from asyncrl.nn import Branched, InputNormalization
from asyncrl.policies import SoftmaxCategoricalHead


def solves(outdir, agent, make_env, target, steps, interval, games=10):
    options = {"steps": steps, "eval_interval": interval, "eval_n_episodes": games}
    train(outdir, agent=agent, make_env=make_env, successful_score=target, **options)
    return (outdir / "successful").exists()


@slow_on_torch
def test_cartpole(tmp_path, backend):
    def tower(outputs):
        return [nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs)]

    model = Branched(nn.Sequential(*tower(2), SoftmaxCategoricalHead()), nn.Sequential(*tower(1)))
    options = {"t_max": 32, "gamma": 0.98, "gae_lambda": 0.9, "act_deterministically": True}
    agent = make_agent(model, lr=3e-3, backend=backend, **options)
    assert solves(tmp_path, agent, lambda *_: gym.make("CartPole-v1"), 475, 400_000, 4000, games=5)


@slow_on_torch
def test_catching_a_ball_from_pixels(tmp_path, backend):
    body = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(448, 64), nn.ReLU()]
    model = nn.Sequential(InputNormalization(0, 4 / 255), *body, heads(64, 3))
    agent = make_agent(model, lr=1e-3, t_max=6, beta=0.05, backend=backend)
    assert eval_performance(Catch(), agent, None, 50)["mean"] < -0.3
    assert solves(tmp_path, agent, lambda *_: Catch(), 0.9, 200_000, 2000, games=50)


@pytest.mark.parametrize("limited_by", ["env", "trainer"])
def test_a_time_limit_bootstraps(tmp_path, backend, limited_by):
    """Were the limit a true end, the value would settle near 2.6."""
    agent = make_agent(lr=0.02, t_max=8, backend=backend)
    if limited_by == "env":
        options = {"make_env": lambda *_: gym.wrappers.TimeLimit(OneState(), 5)}
    else:
        options = {"make_env": lambda *_: OneState(), "max_episode_len": 5}
    train(tmp_path, agent=agent, steps=3000, **options)
    assert agent.model(torch.ones(1, 2))[1].item() == pytest.approx(10, abs=0.3)


class Fields(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.pick, self.heads = pick, heads(2, 2)

    def forward(self, batch):
        return self.heads(self.pick(batch))


CUE, JUNK = Cue.observation_space, gym.spaces.Box(0, 1, (3,), np.float64)


@pytest.mark.parametrize(
    ("space", "show", "pick"),
    [
        (Dict(cue=CUE, junk=JUNK), lambda x: {"cue": x, "junk": np.zeros(3)}, lambda x: x["cue"]),
        (Tuple([Discrete(8), CUE]), lambda x: (7, x), lambda batch: batch[1]),
        (Discrete(2), lambda x: int(x.argmax()), lambda batch: torch.eye(2)[batch]),
    ],
    ids=["dict", "tuple", "discrete"],
)
def test_an_own_module_with_structured_observations(tmp_path, space, show, pick):
    def make_env(*_):
        return gym.wrappers.TransformObservation(Cue(), show, space)

    assert solves(tmp_path, make_agent(Fields(pick), lr=0.05, gamma=0), make_env, 9.5, 50_000, 500)


def test_discrete_actions_that_do_not_start_at_zero(tmp_path):
    class Shifted(gym.ActionWrapper):
        action_space = gym.spaces.Discrete(2, start=5)

        def action(self, action):
            assert action in (5, 6)
            return action - 5

    assert solves(tmp_path, make_agent(gamma=0), lambda *_: Shifted(Cue()), 9.5, 50_000, 500)
