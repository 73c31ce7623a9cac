"""DQN's updates, against the papers' formulas worked one transition at a time."""

import copy
import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from dqn_toys import make_dqn, q_network
from torch import nn
from toys import play, weights

from asyncrl import agents, explorers, q_functions
from asyncrl.losses.td import project
from asyncrl.network.device import DeviceNetwork
from asyncrl.nn import Branched, InputNormalization, RunningNormalization, to_factorized_noisy
from asyncrl.optimizers import SharedAdam, SharedRMSprop
from asyncrl.replay_buffers import PrioritizedReplayBuffer, ReplayBuffer

GAMMA, ATOMS = 0.8, (7, -2.0, 4.0)
BOX = gym.spaces.Box(np.float32([-1, 0, -3]), np.float32([2, 1, 3]))


def table(model, obs):
    """[actions] or [actions, atoms], from the raw layers and without the heads."""
    x = model[1](model[0](torch.as_tensor(obs)))
    count = ATOMS[0] if isinstance(model[-1], q_functions.DistributionalHead) else 1
    if isinstance(model[2], Branched):
        advantages, value = (layer(x) for layer in model[2].child_modules)
        rows = advantages.split(count)
        rows = [value + row - sum(rows) / len(rows) for row in rows]
    else:
        rows = model[2](x).split(count)
    return [row.softmax(0) if count > 1 else row[0] for row in rows]


def quadratic(model, obs, action=None):
    """V - (a - mu)^T L L^T (a - mu) / 2, which is V at the best action."""
    x = model.hidden_layers[0](torch.as_tensor(obs)).relu()
    if action is None:
        return model.v(x)[0]
    middle, half = torch.tensor((BOX.high + BOX.low) / 2), torch.tensor((BOX.high - BOX.low) / 2)
    offset = torch.as_tensor(action) - (middle + half * model.mu(x).tanh())
    d, b, zero = model.mat_diag(x).exp(), model.mat_non_diag(x), torch.zeros(())
    lower = torch.stack([d[0], zero, zero, b[0], d[1], zero, b[1], b[2], d[2]]).view(3, 3)
    return model.v(x)[0] - 0.5 * offset @ lower @ lower.T @ offset


def categorical_target(probs, reward, discount):
    """Algorithm 1 of Bellemare et al., as a sum of triangles."""
    atoms = np.linspace(*ATOMS[1:], ATOMS[0])
    moved, gap = np.clip(reward + discount * atoms, *ATOMS[1:]), atoms[1] - atoms[0]
    return [sum(p * max(0, 1 - abs(x - z) / gap) for p, x in zip(probs, moved)) for z in atoms]  # noqa: B905


def oracle_loss(model, target, state, action, rewards, next_state, terminal, double, clip):
    """The loss, and what a priority is made from."""
    reward = sum(GAMMA**i * r for i, r in enumerate(rewards))
    discount = 0 if terminal else GAMMA ** len(rewards)
    if isinstance(model, q_functions.FCQuadraticStateQFunction):
        best = None
        if double:
            best = model(torch.as_tensor(next_state)[None]).mu[0].detach()
        q, ahead = quadratic(model, state, action), quadratic(target, next_state, best).item()
    else:
        atoms, chooser = torch.linspace(*ATOMS[1:], ATOMS[0]), model if double else target
        means = [(x @ atoms if x.ndim else x).item() for x in table(chooser, next_state)]
        q, ahead = table(model, state)[action], table(target, next_state)[np.argmax(means)].tolist()
        if q.ndim:
            pairs = list(zip(categorical_target(ahead, reward, discount), q, strict=True))
            divergence = sum(m * math.log(m / p.item()) for m, p in pairs if m > 0)
            return -sum(m * p.log() for m, p in pairs), divergence
    error = q - (reward + discount * ahead)
    loss = error.abs() - 0.5 if clip and error.abs() > 1 else 0.5 * error**2
    return loss, error.item()


MODELS = {
    "plain": lambda: q_network(5, 3),
    "dueling": lambda: q_network(5, 3, dueling=True),
    "c51": lambda: q_network(5, 3, atoms=ATOMS),
    "dueling c51": lambda: q_network(5, 3, dueling=True, atoms=ATOMS),
    "naf": lambda: q_functions.FCQuadraticStateQFunction(5, 3, 16, 1, BOX),
}


@pytest.mark.parametrize("variant", MODELS)
@pytest.mark.parametrize(
    ("double", "clip", "num_steps", "accumulator", "kind"),
    [
        (False, True, 1, "mean", ReplayBuffer),
        (True, False, 3, "sum", ReplayBuffer),
        (True, True, 3, "mean", PrioritizedReplayBuffer),
    ],
)
def test_an_update_follows_the_oracle(backend, variant, double, clip, num_steps, accumulator, kind):
    model, rng = MODELS[variant](), np.random.default_rng(0)
    reference, buffer = copy.deepcopy(model), kind(100, num_steps=num_steps)
    # With a large eps the step is nearly the gradient itself, and not only its sign.
    optimizers = [SharedRMSprop(x.parameters(), lr=1, eps=10) for x in (model, reference)]
    options = {"double": double, "clip_delta": clip, "batch_accumulator": accumulator}
    options |= {"optimizer": optimizers[0], "replay_buffer": buffer, "minibatch_size": 24}
    agent = make_dqn(model, gamma=GAMMA, backend=backend, **options)
    agent.target_model.load_state_dict(MODELS[variant]().state_dict())
    states = rng.normal(size=(31, 5)).astype(np.float32)
    for t in range(30):
        action = rng.uniform(BOX.low, BOX.high) if variant == "naf" else rng.integers(3)
        buffer.append(
            states[t], action, 2 * rng.normal(), states[t + 1], is_state_terminal=t % 7 == 6
        )
    batches, reported, sample = [], [], buffer.sample
    buffer.sample = lambda n: batches.append(sample(n)) or batches[-1]
    if kind is PrioritizedReplayBuffer:
        update = buffer.update_errors
        buffer.update_errors = lambda errors: reported.append(errors) or update(errors)

    for _ in range(3):
        agent._update()
        batch, total, td_errors = batches[-1], 0, []
        for i in range(24):
            rewards = batch.rewards[i, : batch.lengths[i]].tolist()
            step = batch.states[i], batch.actions[i], rewards, batch.next_states[i]
            loss, td_error = oracle_loss(
                reference, agent.target_model, *step, batch.terminal[i], double, clip
            )
            total = total + batch.weights[i] * loss / (24 if accumulator == "mean" else 1)
            td_errors.append(td_error)
        optimizers[1].zero_grad()
        total.backward()
        optimizers[1].step()
        wanted = torch.cat([p.detach().flatten() for p in reference.parameters()])
        torch.testing.assert_close(weights(agent), wanted, rtol=1e-3, atol=2e-5)
        if reported:
            np.testing.assert_allclose(reported[-1], td_errors, rtol=1e-3, atol=1e-3)
    assert batch.terminal.any()
    assert (batch.weights.min() < 1) == (kind is PrioritizedReplayBuffer)


def test_projection_keeps_the_mass_and_inside_the_range_the_mean():
    atoms, probs = torch.linspace(-1, 1, 5), torch.rand(200, 5).softmax(1)
    values = torch.cat([torch.rand(100, 5) * 2 - 1, atoms[torch.randint(5, (100, 5))]])
    projected = project(values, probs, atoms)
    torch.testing.assert_close(projected.sum(1), torch.ones(200))
    torch.testing.assert_close(projected @ atoms, (probs * values).sum(1))


def convolutional():
    layers = nn.Conv2d(2, 5, 3, 2), nn.ReLU(), nn.Conv2d(5, 7, 2), nn.ReLU(), nn.Flatten()
    towers = (nn.Sequential(nn.Linear(112, 600), nn.ReLU(), nn.Linear(600, n)) for n in (2, 1))
    return nn.Sequential(
        InputNormalization(scale=1 / 255), *layers, Branched(*towers), q_functions.DuelingHead()
    )


def test_the_backends_agree_on_images():
    results, first = [], convolutional()
    for backend in ("compiled", "torch"):
        model, rng = copy.deepcopy(first), np.random.default_rng(0)
        optimizer = SharedAdam(model.parameters(), eps=1e-2)
        options = {"explorer": explorers.Greedy(), "double": True, "max_grad_norm": 0.1}
        agent = make_dqn(model, optimizer=optimizer, backend=backend, **options)
        np.random.seed(0)
        screen, actions = rng.integers(256, size=(2, 11, 11), dtype=np.uint8), []
        for t in range(60):
            actions.append(agent.act(screen))
            screen[tuple(rng.integers(screen.shape))] = rng.integers(256)  # Changed in place.
            agent.observe(screen, rng.normal(), t % 9 == 8, False)
        results.append((actions, weights(agent)))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=1e-3, atol=1e-5)


def test_the_schedule_of_updates_and_hard_targets(backend):
    options = {"update_interval": 3, "n_times_update": 2, "target_update_interval": 10}
    agent = make_dqn(replay_start_size=7, backend=backend, **options)
    for t in range(1, 41):
        before, old_target = weights(agent), copy.deepcopy(agent.target_model.state_dict())
        play(agent, 1)
        assert agent.optim_t == 2 * max(t // 3 - 2, 0)
        target = torch.cat([p.detach().flatten() for p in agent.target_model.parameters()])
        unmoved = torch.cat([x.flatten() for x in old_target.values()])
        assert torch.equal(target, unmoved if t % 10 else before)


def test_a_soft_target_moves_by_tau(backend):
    options = {"target_update_method": "soft", "soft_update_tau": 0.25, "backend": backend}
    agent = make_dqn(target_update_interval=1, replay_start_size=1, **options)
    wanted = weights(agent)
    for _ in range(10):
        wanted = 0.75 * wanted + 0.25 * weights(agent)
        play(agent, 1)
    target = torch.cat([p.detach().flatten() for p in agent.target_model.parameters()])
    torch.testing.assert_close(target, wanted)


def test_acting_follows_an_edit_of_the_weights(backend):
    agent, obs = make_dqn(explorer=explorers.Greedy(), backend=backend), np.ones(2, np.float32)
    for action in (0, 1, 0):
        with torch.no_grad():
            agent.model[2].bias.copy_(100 * torch.eye(2)[action])
        assert agent.act(obs) == action


def test_a_copy_on_another_device_learns_the_same(tmp_path):
    """The device cpu:0 stands in for the GPU."""
    first, saves = nn.Sequential(RunningNormalization(2), q_network()), []
    for name in ("cpu", "cpu:0"):
        agent = make_dqn(copy.deepcopy(first), explorer=explorers.Greedy(), backend="torch")
        agent.device = torch.device(name)
        np.random.seed(0)
        for t in range(90):
            agent.optimizer.param_groups[0]["lr"] = 0.01 / (1 + t)
            play(agent, 1, obs=np.float32([t % 3, t % 5]))
        agent.save(tmp_path / name)
        saves.append([torch.load(path) for path in sorted((tmp_path / name).glob("*.pt"))])
        saves[-1][1] = saves[-1][1]["state"]
    assert isinstance(agent._current_networks().learner, DeviceNetwork)
    assert saves[0][0]["0.count"] == 64
    torch.testing.assert_close(*saves, rtol=1e-3, atol=1e-5)


def test_a_save_keeps_its_atoms_and_loads_from_pfrls_three_files(tmp_path):
    def make(v_max):
        kind = q_functions.DistributionalFCStateQFunctionWithDiscreteAction
        return make_dqn(kind(2, 2, 3, 0, v_max, 4, 1))

    make(8).save(tmp_path)
    for name in ("manifest.json", "progress.pt"):
        (tmp_path / name).unlink()
    (agent := make(1)).load(tmp_path)
    assert torch.load(tmp_path / "model.pt")["z_values"].tolist() == [0, 4, 8]
    assert agent.model(torch.ones(1, 2)).z_values.tolist() == [0, 4, 8]


def test_an_optimizer_from_before_the_noise_is_refused():
    optimizer = torch.optim.Adam((model := q_network()).parameters())
    to_factorized_noisy(model)
    with pytest.raises(ValueError, match="build it after to_factorized_noisy"):
        make_dqn(model, optimizer=optimizer)


def test_naf_explores_within_its_bounds_without_a_trainer():
    agent = make_dqn(MODELS["naf"](), explorer=explorers.AdditiveOU(sigma=9))
    assert all(agent.act(np.ones(5, np.float32)) in BOX for _ in range(20))


def test_an_absent_gpu_is_refused():
    with pytest.raises(ValueError, match=r"gpu is 99, but .* Use -1"):
        make_dqn(gpu=99)


def test_pfrls_names_are_spellings_of_one_class():
    kinds = agents.DQN, agents.DoubleDQN, agents.CategoricalDQN, agents.CategoricalDoubleDQN
    assert [make_dqn(kind=kind).double for kind in kinds] == [False, True, False, True]


def noisy():
    to_factorized_noisy(model := q_network())
    return model


@pytest.mark.parametrize(
    ("make_model", "wanted"),
    [
        (lambda: q_functions.FCStateQFunctionWithDiscreteAction(2, 2, 8, 2), "compiled"),
        (lambda: q_functions.FCStateQFunctionWithDiscreteAction(2, 2, 8, 0), "compiled"),
        (lambda: q_functions.FCStateQFunctionWithDiscreteAction(2, 2, 8, 1, torch.sin), "torch"),
        (
            lambda: q_functions.DistributionalFCStateQFunctionWithDiscreteAction(
                2, 2, 5, 0, 1, 8, 1
            ),
            "compiled",
        ),
        (noisy, "compiled"),
        (lambda: nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), "torch"),
    ],
)
def test_the_choice_of_backend(make_model, wanted):
    agent = make_dqn(make_model())
    before = copy.deepcopy(agent.model.state_dict())
    for t in range(30):
        play(agent, 1, obs=np.float32([t % 3, 1]))
    assert agent.backend == wanted
    after = agent.model.state_dict()
    assert {key for key in after if torch.equal(before[key], after[key])} <= {"z_values"}


def test_a_hook_on_a_head_is_honoured():
    agent, calls = make_dqn(q_network(dueling=True), explorer=explorers.Greedy()), []
    assert agent.backend == "compiled"
    agent.model[-1].register_forward_hook(lambda *_: calls.append(1))
    play(agent, 1)
    assert calls


def test_a_plain_adam_keeps_its_identity_and_its_state():
    model = q_network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    agent = make_dqn(model, optimizer=optimizer)
    assert agent.optimizer is optimizer
    assert agent.backend == "compiled"
    torch.testing.assert_close(optimizer.state_dict()["state"], before, check_dtype=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(["gamma", "soft_update_tau", "eval_epsilon"], [2, math.nan]),
        *itertools.product(["minibatch_size", "update_interval", "n_times_update"], [0, 1.5]),
        ("target_update_method", "Hard"),
        ("batch_accumulator", "max"),
        ("replay_start_size", 10**5),
        ("gpu", "cuda"),
        ("replay_buffer", None),
        ("explorer", 0.1),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name} is {value!r}"):
        make_dqn(**{name: value})
