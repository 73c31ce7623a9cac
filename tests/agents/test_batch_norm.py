"""Batch norm has no variance to divide by in an agent that acts on one vector at a time."""

import pytest
import torch
from torch import nn
from toys import Cue, acer_head, heads, make_acer, make_agent, make_q, play, train

from asyncrl.agents import IMPALA
from asyncrl.experiments import eval_performance
from asyncrl.optimizers import SharedAdam


def build(algorithm, norm):
    head = {"acer": acer_head(16, 2), "q": nn.Linear(16, 2)}.get(algorithm, heads(16, 2))
    model = nn.Sequential(nn.Linear(2, 16), norm, nn.Tanh(), head)
    if algorithm == "impala":
        return IMPALA(model, SharedAdam(model.parameters()), t_max=5)
    return {"a3c": make_agent, "acer": make_acer, "q": make_q}[algorithm](model=model)


@pytest.mark.parametrize("algorithm", ["a3c", "acer", "impala", "q"])
def test_it_is_refused_before_anything_is_written(tmp_path, algorithm):
    with pytest.raises(ValueError, match=r"BatchNorm1d gets one value .* Use nn\.LayerNorm"):
        train(tmp_path / "run", agent=build(algorithm, nn.BatchNorm1d(16)))
    assert not list(tmp_path.glob("run/*.txt"))


@pytest.mark.parametrize("keeps_statistics", [True, False])
def test_it_is_refused_in_a_loop_without_the_trainer(keeps_statistics):
    agent = build("a3c", nn.BatchNorm1d(16, track_running_stats=keeps_statistics))
    with pytest.raises(ValueError, match=r"Use nn\.LayerNorm"):
        play(agent, 1)


@pytest.mark.parametrize("remedy", [lambda: nn.LayerNorm(16), lambda: nn.BatchNorm1d(16).eval()])
def test_the_remedies_learn(tmp_path, remedy):
    agent = build("a3c", norm := remedy())
    agent.gamma, agent.act_deterministically = 0.5, True
    train(tmp_path, agent=agent, processes=1, steps=600)
    assert eval_performance(Cue(), agent, None, 5)["mean"] == 10
    assert not torch.equal(norm.weight, torch.ones(16))
