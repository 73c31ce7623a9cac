"""Models that are wired at random, from every part that the kernels have."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from asyncrl.nn import InputNormalization, RecurrentSequential
from asyncrl.policies import SoftmaxCategoricalHead

ACTIVATIONS = [
    *(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Identity),
    *(lambda: nn.GELU("tanh"), lambda: nn.ELU(0.7), lambda: nn.LeakyReLU(0.2)),
]
FUNCTIONS = [
    *(F.relu, torch.tanh, F.silu, F.elu, F.leaky_relu, F.gelu, torch.Tensor.sigmoid),
    *(lambda x: (x + 1).relu_(), lambda x: F.elu(x * 2, inplace=True), lambda x: 1 - x / 3),
    *(lambda x: (-x).clamp(-0.5, 0.7), lambda x: (x**2 + 1).sqrt().log(), lambda x: x.tanh().exp()),
]
PAIRS = [torch.add, torch.sub, torch.mul, lambda x, y: x / (2 + y.tanh())]


class Graph(nn.Module):
    """Each step applies a function to earlier values. The first values are the observation's."""

    def __init__(self, keys):
        super().__init__()
        self.keys, self.steps, self.ends = keys, [], []
        self.parts, self.head = nn.ModuleList(), SoftmaxCategoricalHead()

    def forward(self, obs):
        values = [obs[key] for key in self.keys] if self.keys else [obs]
        for function, inputs in self.steps:
            is_part = isinstance(function, int)
            values.append(
                (self.parts[function] if is_part else function)(*(values[i] for i in inputs))
            )
        logits, value, *others = (values[i] for i in self.ends)
        return self.head(logits), value, *others


class Shift(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.randn(1, width)), nn.Parameter(torch.randn(()))
        self.register_buffer("centre", torch.randn(width))

    def forward(self, x):
        return (x - self.centre * 2) * self.gain.sigmoid() + self.offset


def overwrite_through_a_view(x):
    y = x.clone()
    y[:, :1].mul_(3)
    y[:, -1] = x[:, 0]
    return y


class Builder:
    def __init__(self, rng, probes, keys):
        self.rng, self.values, self.model = rng, list(probes), Graph(keys)

    def add(self, function, *inputs):
        self.values.append(function(*(self.values[i] for i in inputs)))
        if isinstance(function, nn.Module):
            self.model.parts.append(function)
            function = len(self.model.parts) - 1
        self.model.steps.append((function, inputs))
        return len(self.values) - 1

    def activate(self, i):
        rng = self.rng
        return self.add(
            rng.choice([rng.choice(ACTIVATIONS)(), rng.choice(FUNCTIONS), nn.ReLU()]), i
        )

    def linear(self, i, width=None):
        width, bias = width or self.rng.randint(1, 70), self.rng.random() < 0.8
        return self.add(nn.Linear(self.values[i].shape[1], width, bias), i)

    def image(self, i):
        """From pixels to a vector."""
        rng, shape = self.rng, self.values[i].shape[1:]
        if self.values[i].dtype == torch.uint8:
            mean = np.random.default_rng(0).uniform(0, 255, shape[rng.randrange(3) :])
            scalings = [InputNormalization(mean, 0.01, limit=1.2), lambda x: x.float() / 255 - 0.5]
            i = self.add(rng.choice(scalings), i)
        if shape[2] < 6 and rng.random() < 0.7:
            i = self.add(lambda x: x.permute(0, 3, 1, 2)[:, :3], i)
        is_first = True
        for _ in range(rng.randint(0, 4)):
            channels, *size = self.values[i].shape[1:]
            kind = rng.choice(["conv", "conv", "pool"] + ["residual", "scale"] * (not is_first))
            if kind == "conv":
                padding = rng.randint(0, 3), rng.randint(0, 3)
                window = [
                    rng.randint(1, min(n + 2 * p, 5)) for n, p in zip(size, padding, strict=True)
                ]
                stride, bias = (rng.randint(1, 3), rng.randint(1, 3)), rng.random() < 0.8
                layer = nn.Conv2d(channels, rng.randint(1, 35), window, stride, padding, bias=bias)
                i = self.activate(self.add(layer, i))
            elif kind == "pool":
                window = rng.randint(1, min(*size, 3))
                geometry = window, rng.randint(1, 2), rng.randint(0, window // 2)
                maximum = nn.MaxPool2d(*geometry, ceil_mode=rng.random() < 0.3)
                i = self.add(rng.choice([maximum, nn.AvgPool2d(*geometry)]), i)
            elif kind == "residual":
                inner = self.add(nn.Conv2d(channels, channels, 3, padding="same"), self.activate(i))
                i = self.add(rng.choice(PAIRS), i, inner)
            else:
                i = self.add(InputNormalization(0.1, torch.rand(channels, 1, 1)), i)
            is_first = False
        flattenings = [nn.Flatten(), lambda x: x.reshape(x.size(0), -1), lambda x: x.flatten(1)]
        i = self.add(rng.choice(flattenings), i)
        return self.activate(self.linear(i)) if rng.random() < 0.8 else i

    def vector(self, pool):
        """One more step, on the vectors so far."""
        rng, i = self.rng, self.rng.choice(pool[-3:])
        width = self.values[i].shape[1]
        match rng.randrange(10):
            case 0 if width > 3:
                return self.add(nn.LayerNorm(width, elementwise_affine=rng.random() < 0.8), i)
            case 1:
                return self.add(
                    rng.choice(PAIRS), i, self.linear(rng.choice(pool), rng.choice([1, width]))
                )
            case 2:
                return self.add(lambda *x: torch.cat(x, 1), i, *rng.choices(pool, k=2))
            case 3 if width > 1:
                parts = [
                    lambda x: x.chunk(2, 1)[1],
                    lambda x: x[:, ::2],
                    lambda x: x.split(1, -1)[0],
                ]
                return self.add(rng.choice(parts), i)
            case 4:
                return self.add(rng.choice([Shift(width), overwrite_through_a_view]), i)
            case 5 if width < 100:
                layer = nn.Linear(width, width)
                return self.add(layer, self.activate(self.add(layer, i)))
            case 6:
                parts = [
                    lambda x: x - x.mean(1, keepdim=True),
                    lambda x: x.view(len(x), 3, -1).sum(1),
                ]
                return self.add(rng.choice(parts), self.linear(i, 12))
            case 7:
                return self.add(lambda x, y: torch.cat([x.detach(), y], -1), i, self.linear(i))
        return self.activate(self.linear(i))


def random_problem(seed, recurrent=False):
    """A model, and a stream of observations in which nothing, a little or all may change."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    torch.manual_seed(seed)
    fields = []
    for _ in range(1 if recurrent else rng.choice([1, 1, 2, 3])):
        image = rng.randint(1, 5), rng.randint(1, 20), rng.choice([3, rng.randint(1, 36)])
        vector = (rng.randint(1, 40),), np.float32
        kinds = [(image, np.uint8), (image, np.float32), vector, vector, ((2,), np.int64)]
        fields.append(vector if recurrent else rng.choice(kinds))
    keys = None if len(fields) == 1 else rng.choice([[0, 1, 2], "abc"])[: len(fields)]

    def stream(shape, dtype):
        obs = noise.random(shape)
        while True:
            moving = noise.random(shape) < rng.choice([0, 0.002, 0.02, 0.2, 1])
            obs = np.where(moving, noise.random(shape) * (noise.random(shape) < 0.7), obs)
            yield (obs * {np.uint8: 255, np.int64: 7}.get(dtype, 1)).astype(dtype)

    def observations():
        for parts in zip(*(stream(*field) for field in fields), strict=True):
            yield (
                dict(zip(keys, parts, strict=True))
                if isinstance(keys, str)
                else parts
                if keys
                else parts[0]
            )

    probes, below = [torch.from_numpy(np.zeros((1, *x), dtype)) for x, dtype in fields], []
    for _ in range(rng.randint(1, 2) * recurrent):
        size, kind = rng.randint(1, 40), rng.choice([nn.LSTM, nn.GRU])
        below += [kind(probes[0].shape[1], size, rng.randint(1, 2), rng.random() < 0.8)]
        below += [rng.choice(ACTIVATIONS)()]
        probes = [torch.zeros(1, size)]
    builder, pool = Builder(rng, probes, keys), []
    for i, probe in enumerate(probes):
        if probe.dtype == torch.int64:
            table = nn.Embedding(7, rng.randint(1, 20), rng.choice([None, 0]))
            i = builder.add(rng.choice([table, lambda x: F.one_hot(x, 7).float()]), i)
            i = builder.add(nn.Flatten(), builder.add(nn.Identity(), i))
        pool.append(builder.image(i) if probe.ndim == 4 else i)
    pool.append(builder.add(lambda *x: torch.cat(x, dim=1), *pool) if keys else pool[0])
    for _ in range(rng.randint(0, 5)):
        pool.append(builder.vector(pool))
    model = builder.model
    model.ends = [builder.linear(pool[-1], rng.randint(2, 20)), builder.linear(rng.choice(pool), 1)]
    model.ends += [pool[-1]] * (rng.random() < 0.3)
    model = RecurrentSequential(*below, model) if recurrent else model
    for parameter in list(model.parameters())[:-3]:
        parameter.requires_grad_(rng.random() < (0.5 if seed % 5 == 0 else 1))
    return model, observations()
