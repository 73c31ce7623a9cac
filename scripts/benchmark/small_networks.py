"""Trials of A3C with one worker: many CartPoles beside SB3's A2C, and networks of a user's own."""

from typing import Any

import gymnasium as gym
import torch
from stopwatch import Stopwatch
from torch import Tensor, nn

ENVS, VECTOR_ENVS, BATCH_T_MAX, T_MAX, LR = 16, 256, 32, 16, 7e-4


def heads(width: int, actions: int) -> nn.Module:
    from asyncrl import policies
    from asyncrl.nn import Branched

    policy = nn.Sequential(nn.Linear(width, actions), policies.SoftmaxCategoricalHead())
    return Branched(policy, nn.Linear(width, 1))


def towers() -> nn.Module:
    """As SB3's MlpPolicy."""
    both = heads(64, 2)
    for i, last in enumerate(both.child_modules):
        hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        both.child_modules[i] = nn.Sequential(*hidden, last)
    return both


def layer_norm() -> nn.Module:
    layers = [x for n in (4, 64) for x in (nn.Linear(n, 64), nn.LayerNorm(64), nn.GELU())]
    return nn.Sequential(*layers, heads(64, 2))


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.heads = nn.Linear(4, 64), heads(64, 2)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))

    def forward(self, x: Tensor) -> Any:
        x = self.first(x)
        return self.heads(x + self.layers[1](nn.functional.silu(self.layers[0](x))))


def gru() -> nn.Module:
    from asyncrl.nn import RecurrentSequential

    return RecurrentSequential(nn.Linear(4, 64), nn.Tanh(), nn.GRU(64, 64), heads(64, 2))


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


def impala() -> nn.Module:
    """The large network of Espeholt et al. 2018, figure 3, without its LSTM."""
    from asyncrl.nn import InputNormalization

    layers: list[nn.Module] = [InputNormalization(0, 1 / 255)]
    for inputs, channels in [(4, 16), (16, 32), (32, 32)]:
        layers += [nn.Conv2d(inputs, channels, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
        layers += [Block(channels), Block(channels)]
    dense = nn.ReLU(), nn.Flatten(), nn.Linear(32 * 11 * 11, 256), nn.ReLU()
    return nn.Sequential(*layers, *dense, heads(256, 6))


class TwoChoices(gym.ActionWrapper[Any, Any, Any]):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.action_space = gym.spaces.MultiDiscrete([2, 3])

    def action(self, action: Any) -> int:
        return int(action[0])


def make_env(job: str) -> Any:
    from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind

    if job == "impala":
        return wrap_deepmind(make_atari("Pong"))
    if job == "vector":
        return gym.make_vec("CartPole-v1", VECTOR_ENVS)
    return (TwoChoices if job == "multidiscrete" else lambda x: x)(gym.make("CartPole-v1"))


def make_agent(job: str, backend: str) -> Any:
    from asyncrl import agents, optimizers, presets

    class OwnLoss(agents.A3C):
        def loss(self, log_probs: Tensor, entropies: Tensor, values: Tensor, *rest: Any) -> Tensor:
            return super().loss(log_probs, entropies, values, *rest) + 1e-3 * values.abs().sum()

    if job == "multidiscrete":
        return presets.make_agent("a3c", make_env(job), t_max=T_MAX, backend=backend)
    networks = {"layernorm": layer_norm, "residual": Residual, "gru": gru, "impala": impala}
    model, is_batch = networks.get(job, towers)(), job in ("batch", "vector")
    return (OwnLoss if job == "loss" else agents.A3C)(
        model,
        optimizers.SharedRMSprop(model.parameters(), LR, eps=1e-5),
        BATCH_T_MAX if is_batch else T_MAX,
        gamma=0.99,
        max_grad_norm=0.5,
        recurrent=job == "gru",
        batch_envs=is_batch,
        backend=backend,
    )


def run(library: str, backend: str, job: str, watch: Stopwatch, outdir: str) -> None:
    torch.set_num_threads(1)
    if library == "sb3":
        from stable_baselines3 import A2C
        from stable_baselines3.common.env_util import make_vec_env

        peer = A2C("MlpPolicy", make_vec_env("CartPole-v1", ENVS), LR, BATCH_T_MAX, device="cpu")
        peer.learn(10**9, lambda *_: watch.note(0, ENVS) or True)
        return
    from asyncrl import callbacks, experiments

    class Count(callbacks.Callback):
        """A hook would cost as much as the step that it counts."""

        every_seconds, noted = 0.02, 0

        def on_seconds(self, run: callbacks.Run) -> None:
            watch.note(0, run.step - self.noted)
            self.noted = run.step

    options = {"envs_per_worker": ENVS if job == "batch" else 1, "callbacks": [Count()]}
    options |= {"agent": make_agent(job, backend), "steps": 10**10, "eval_interval": None}
    experiments.train_agent_async(outdir, 1, lambda *_: make_env(job), **options)
