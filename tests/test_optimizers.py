import copy
import multiprocessing

import numpy as np
import pytest
import torch
from torch import nn

from asyncrl.optimizers import (
    SharedAdam,
    SharedRMSprop,
    SharedRMSpropDebiased,
    SharedRMSpropEpsInsideSqrt,
)


def descend(optimizer, parameter, grad):
    parameter.grad = grad.clone()
    optimizer.step()


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (SharedRMSprop, torch.optim.RMSprop, {}),
        (SharedRMSprop, torch.optim.RMSprop, {"momentum": 0.5, "centered": True}),
        (SharedAdam, torch.optim.Adam, {}),
        (SharedAdam, torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    ],
)
def test_state_is_shared_from_the_start_and_steps_equal_torchs(ours, theirs, options):
    a = nn.Parameter(torch.randn(3, 4))
    b = copy.deepcopy(a)
    shared, plain = ours([a], **options), theirs([b], **options)
    tensors = dict(shared.state[a])
    for grad in torch.randn(10, 3, 4):
        descend(shared, a, grad)
        descend(plain, b, grad)
    torch.testing.assert_close(a, b)
    assert tensors.keys() == plain.state[b].keys()
    assert all(x.is_shared() and x is shared.state[a][name] for name, x in tensors.items())


@pytest.mark.parametrize(("momentum", "centered"), [(0, False), (0.5, True)])
def test_epsilon_is_inside_the_square_root(momentum, centered):
    parameter = nn.Parameter(torch.zeros(5))
    options = {"momentum": momentum, "centered": centered}
    optimizer = SharedRMSpropEpsInsideSqrt([parameter], lr=0.1, alpha=0.9, eps=0.3, **options)
    grads, directions, want = np.random.randn(8, 5), [], 0
    for t, grad in enumerate(grads):
        descend(optimizer, parameter, torch.tensor(grad).float())
        shares = 0.1 * 0.9 ** np.arange(t, -1, -1)
        variance = shares @ grads[: t + 1] ** 2 - centered * (shares @ grads[: t + 1]) ** 2
        directions.append(grad / np.sqrt(variance + 0.3))
        want -= 0.1 * sum(momentum**age * x for age, x in enumerate(reversed(directions)))
    np.testing.assert_allclose(parameter.detach(), want, atol=1e-5)


def test_debiased_rmsprop_is_adam_without_momentum():
    a, b = nn.Parameter(torch.zeros(5)), nn.Parameter(torch.zeros(5))
    ours = SharedRMSpropDebiased([a], lr=0.1, alpha=0.999, eps=1e-20)
    theirs = torch.optim.Adam([b], lr=0.1, betas=(0.0, 0.999), eps=1e-20)
    for grad in torch.randn(10, 5):
        descend(ours, a, grad)
        descend(theirs, b, grad)
    torch.testing.assert_close(a, b)


def test_processes_taking_turns_equal_one_adam_across_a_reload(tmp_path):
    grads, single = torch.randn(10, 6), nn.Parameter(torch.zeros(6))
    reference = torch.optim.Adam([single], lr=0.1)
    parameter = nn.Parameter(torch.zeros(6).share_memory_())
    optimizer = SharedAdam([parameter], lr=0.1)
    for turn, grad in enumerate(grads):
        if turn == 5:
            torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
            optimizer = SharedAdam([parameter])
            optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
        context = multiprocessing.get_context("fork")
        worker = context.Process(target=descend, args=(optimizer, parameter, grad))
        worker.start()
        worker.join()
        descend(reference, single, grad)
    torch.testing.assert_close(parameter, single)
