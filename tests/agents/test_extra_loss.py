"""A user's term in the loss, and a model's extra outputs."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from toys import Cue, acer_head, heads, weights

from asyncrl import Learner, agents, presets
from asyncrl.cli.main import main
from asyncrl.losses.extra import RolloutTensors
from asyncrl.nn import Branched, RecurrentSequential
from asyncrl.optimizers import SharedRMSpropEpsInsideSqrt


class Heads(nn.Module):
    def __init__(self, usual):
        super().__init__()
        self.usual, self.guess = usual, nn.Linear(8, 1)

    def forward(self, x):
        return *self.usual(x), {"guess": self.guess(x)[:, 0]}


def make(observations=None, actions=None, kind="own", usual=None):
    usual = usual or heads(8, 2)
    if kind == "plain":
        return nn.Sequential(nn.Linear(2, 8), Branched(*usual.child_modules, nn.Linear(8, 1)))
    if kind == "recurrent":
        return RecurrentSequential(nn.LSTM(2, 8), Heads(usual))
    return nn.Sequential(nn.Linear(2, 8), Heads(usual))


def term(rollout):
    (extra,) = rollout.extras
    guess = extra["guess"] if isinstance(extra, dict) else extra[:, 0]
    return guess @ (rollout.rewards + 10 * rollout.actions + 100 * rollout.observations[:, 0])


class Guessing(agents.A3C):
    def extra_loss(self, rollout):
        return term(rollout)


def play(agent, episodes):
    """Each step's weight in `term`, and its observation."""
    rng, steps = np.random.default_rng(0), []
    for length, done in episodes:
        obs = rng.random(2, np.float32)
        for t in range(length):
            action, reward, is_last = agent.act(obs), rng.random(), t == length - 1
            steps.append((reward + 10 * action + 100 * obs[0], obs.copy()))
            rng.random(dtype=np.float32, out=obs)  # An env may reuse its array.
            agent.observe(obs, reward, is_last and done, is_last and not done)
    return steps


ACER = {"replay_buffer": None, "t_max": 9}
PPO = {"update_interval": 8, "epochs": 1}
THREE = [(3, False), (1, True), (4, False)]


@pytest.mark.parametrize(
    ("parent", "kind", "options", "episodes", "scale"),
    [
        (agents.A3C, "plain", {"t_max": 9}, [(4, False)], 1),
        (agents.A3C, "own", {"t_max": 9, "normalize_grad_by_t_max": True}, [(4, True)], 1 / 4),
        (agents.A3C, "recurrent", {"t_max": 9}, [(4, False)], 1),
        (agents.IMPALA, "own", {"batch_size": 3}, THREE, 1 / 3),
        (agents.IMPALA, "recurrent", {"batch_size": 3}, THREE, 1 / 3),
        (agents.PPO, "own", PPO, THREE, 1 / 8),
        (agents.PPO, "recurrent", PPO, THREE, 1 / 8),
        (agents.ACER, "own", ACER, [(4, False)], 1 / 4),
        (agents.ACER, "recurrent", ACER, [(4, True)], 1 / 4),
    ],
)
def test_the_term_gets_each_steps_own_row(parent, kind, options, episodes, scale):
    class Agent(parent):
        def extra_loss(self, rollout):
            return term(rollout)

    model = make(kind=kind, usual=acer_head(8, 2) if parent is agents.ACER else None)
    before, is_recurrent = copy.deepcopy(model), kind == "recurrent"
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    agent = Agent(model, optimizer, gamma=0.9, recurrent=is_recurrent, **options)
    agent.check_fit(np.zeros(2, np.float32), Cue().action_space)
    weights, observations = (
        torch.tensor(np.array(x)) for x in zip(*play(agent, episodes), strict=True)
    )

    # The head is linear, so its gradient is the weighted sum of its inputs.
    parts = observations.split([length for length, _ in episodes])
    features = torch.cat([before[0](x)[0] if is_recurrent else before[0](x) for x in parts])
    old, new = (x[1].child_modules[2] if kind == "plain" else x[1].guess for x in (before, model))
    torch.testing.assert_close((old.weight - new.weight)[0], scale * weights.float() @ features)
    assert agent.backend == "torch"


@pytest.mark.parametrize("backend", ["compiled", "torch"])
@pytest.mark.parametrize("algorithm", ["a3c", "impala"])
def test_an_unused_extra_output_is_not_taken_for_the_value(algorithm, backend):
    longer = make(kind="plain")
    shorter = copy.deepcopy(longer)
    del shorter[1].child_modules[2]
    for model in (longer, shorter):
        agent = presets.make_agent(algorithm, Cue(), model=model, backend=backend)
        random.seed(0)
        play(agent, THREE)
    for name, weight in shorter.state_dict().items():
        torch.testing.assert_close(longer.state_dict()[name], weight)


@pytest.mark.parametrize("kind", ["plain", "recurrent"])
def test_predict_and_export_pass_over_extra_outputs(tmp_path, kind):
    learner = Learner(Guessing, Cue(), model=make(kind=kind))
    batch = np.eye(2, dtype=np.float32)
    likeliest = learner.action_probability(batch).argmax(1)
    assert (learner.predict(batch, deterministic=True) == likeliest).all()
    state = {"state": torch.zeros(2, 2, 8)} if kind == "recurrent" else {}
    exported = learner.export(deterministic=True).module()(torch.from_numpy(batch), **state)
    assert (exported[0] if state else exported).tolist() == likeliest.tolist()


def test_the_command_trains_and_evaluates_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "guesser.py").write_text(f"from {__name__} import Guessing, make")
    own = ["guesser:Guessing", "toys:Cue", "--model", "guesser:make"]
    main(["train", *own, "--steps", "200", "--workers", "1", "--outdir", "run"])
    main(["eval", "run", "--episodes", "2"])
    assert "Mean score" in capsys.readouterr().out


class Scalar(Heads):
    def forward(self, x):
        return *self.usual(x), x.sum()


@pytest.mark.parametrize(
    ("head", "extra_loss", "message"),
    [
        (heads(8, 2), term, "with the model's 0 extra outputs: not enough values"),
        (heads(8, 2), lambda x: x.rewards, r"gave a tensor of shape \[1\]; return one number"),
        (heads(8, 2), lambda x: None, "gave None"),
        (Scalar(heads(8, 2)), term, r"an extra output of the model is \[\]"),
    ],
)
def test_a_misfit_is_refused_before_a_folder_is_made(tmp_path, head, extra_loss, message):
    kind = type("Mine", (agents.A3C,), {"extra_loss": staticmethod(extra_loss)})
    model = nn.Sequential(nn.Linear(2, 8), head)
    with pytest.raises(ValueError, match=message):
        Learner(kind, Cue(), model=model, outdir=tmp_path / "run").learn(10)
    assert not (tmp_path / "run").exists()


def reads_weights(agent, rollout):
    return sum(p.square().sum() for p in agent.model.parameters())


def reads_a_kept_weight(agent, rollout):
    return agent.kept.square().sum()


def calls_the_model(agent, rollout):
    policy, values, _ = agent.model(rollout.observations + 1)
    return policy.logits[:, 0].sum() + values.square().sum()


def calls_a_spare(agent, rollout):
    return agent.model[0].spare(rollout.extras[0]).square().sum()


def calls_another_module(agent, rollout):
    return agent.other(rollout.extras[0]).square().sum()


@pytest.mark.parametrize("way", ["loss", "extra_loss", "batch of extra_loss"])
@pytest.mark.parametrize(
    "own",
    [reads_weights, reads_a_kept_weight, calls_the_model, calls_another_module, calls_a_spare],
)
def test_an_own_loss_keeps_the_kernels_and_all_of_its_gradient(own, way):
    class Agent(agents.IMPALA if way.startswith("batch") else agents.A3C):
        def loss(self, log_probs, *others):
            fake = RolloutTensors(torch.ones(3, 2), None, None, (log_probs[:, None],))
            return super().loss(log_probs, *others) + own(self, fake)

        def extra_loss(self, rollout):
            return own(self, rollout)

    delattr(Agent, "extra_loss" if way == "loss" else "loss")
    options, found = {"batch_size": 3} if way.startswith("batch") else {}, []
    for backend, keeps_weight in [("compiled", True), ("torch", True), ("torch", False)]:
        torch.manual_seed(0)
        model, other = make(kind="plain"), nn.Linear(1, 1)
        model[0].spare = nn.Linear(1, 1)
        optimizer = SharedRMSpropEpsInsideSqrt(model.parameters(), lr=0.1, eps=10)
        agent = Agent(model, optimizer, 9, 0.9, max_grad_norm=3, backend=backend, **options)
        agent.kept, agent.other = model[0].weight, other
        if not keeps_weight:  # The reference finds that weight in the model.
            del agent.kept
            Agent.kept = property(lambda self: self.model[0].weight)
        model[0].weight.grad = torch.ones(8, 2)  # Left by something earlier.
        random.seed(0)
        play(agent, THREE)
        found.append((weights(agent), other.weight.grad))
    torch.testing.assert_close(found[0], found[2])
    torch.testing.assert_close(found[1], found[2])
    assert (found[0][1] is not None) == (own is calls_another_module)
