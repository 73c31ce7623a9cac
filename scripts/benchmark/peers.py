"""PFRL and Stable-Baselines3 on Atari. Runs in .venv-peers.

As a script, `peers.py GAME SECONDS` trains PPO for that long and prints its score.
"""

import statistics
import sys
import time
from typing import Any

import ale_py
import gym as old_gym
import gymnasium
import numpy as np
from stopwatch import REPLAY_START, Stopwatch
from torch import nn

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def body_of_2016() -> list[nn.Module]:
    convolutions = [nn.Conv2d(4, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2)]
    return [*convolutions, nn.ReLU(), nn.Flatten(), nn.Linear(2592, 256), nn.ReLU()]


class OldApi(old_gym.Env):
    """A Gymnasium env as PFRL and its Atari wrappers expect it."""

    def __init__(self, env: Any, seed: int) -> None:
        self._env = env
        env.reset(seed=seed)
        self.np_random = np.random.RandomState(seed)
        self.action_space = old_gym.spaces.Discrete(int(env.action_space.n))
        if hasattr(env, "ale"):
            self.ale, self.get_action_meanings = env.ale, env.get_action_meanings
            self.observation_space = old_gym.spaces.Box(0, 255, (210, 160, 3), np.uint8)

    def reset(self) -> Any:
        return self._env.reset()[0]

    def step(self, action: int) -> tuple[Any, float, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self._env.step(int(action))
        return obs, reward, terminated, {**info, "needs_reset": truncated}


def pfrl_agent(variant: str, n_actions: int) -> Any:
    """As in PFRL's examples. `variant` is "", "lstm" or "acer"."""
    import pfrl

    options = {"phi": lambda x: np.asarray(x, np.float32) / 255, "max_grad_norm": 40}
    policy = nn.Sequential(nn.Linear(256, n_actions), pfrl.policies.SoftmaxCategoricalHead())
    if variant == "acer":
        q = nn.Sequential(nn.Linear(256, n_actions), pfrl.q_functions.DiscreteActionValueHead())
        model = nn.Sequential(*body_of_2016(), pfrl.agents.acer.ACERDiscreteActionHead(policy, q))
        model.apply(pfrl.initializers.init_chainer_default)
        optimizer = pfrl.optimizers.SharedRMSpropEpsInsideSqrt(model.parameters(), 7e-4, eps=4e-3)
        options |= {"n_times_replay": 4, "replay_start_size": REPLAY_START}
        buffer = pfrl.replay_buffers.EpisodicReplayBuffer(10**5)
        return pfrl.agents.ACER(model, optimizer, 5, 0.99, buffer, **options)
    heads = pfrl.nn.Branched(policy, nn.Linear(256, 1))
    if variant == "lstm":
        model = pfrl.nn.RecurrentSequential(*body_of_2016(), nn.LSTM(256, 256), heads)
    else:
        model = nn.Sequential(*body_of_2016(), heads)
    optimizer = pfrl.optimizers.SharedRMSpropEpsInsideSqrt(model.parameters(), 7e-4, eps=0.1)
    return pfrl.agents.A3C(model, optimizer, 5, 0.99, recurrent=variant == "lstm", **options)


def pfrl_atari(game: str, seed: int) -> Any:
    from pfrl.wrappers import atari_wrappers as atari

    env = OldApi(gymnasium.make(f"{game}NoFrameskip-v4").unwrapped, seed)
    return atari.wrap_deepmind(atari.MaxAndSkipEnv(atari.NoopResetEnv(env, noop_max=30), skip=4))


def run_pfrl(variant: str, game: str, workers: int, watch: Stopwatch, outdir: str) -> None:
    import pfrl

    def make_env(index: int, test: bool) -> Any:
        return pfrl_atari(game, index)

    pfrl.experiments.train_agent_async(
        outdir,
        workers,
        make_env,
        agent=pfrl_agent(variant, make_env(0, False).action_space.n),
        eval_interval=None,
        global_step_hooks=[watch.hook],
        random_seeds=list(range(workers)),
    )


def sb3_envs(game: str, count: int, **options: Any) -> Any:
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    envs = make_atari_env(
        f"{game}NoFrameskip-v4",
        count,
        seed=0,
        vec_env_cls=SubprocVecEnv,
        vec_env_kwargs={"start_method": "fork"},
        **options,
    )
    return VecFrameStack(envs, 4)


def run_a2c(game: str, workers: int, watch: Stopwatch, outdir: str) -> None:
    from stable_baselines3 import A2C
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Body(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 256)
            self.layers = nn.Sequential(*body_of_2016())

        def forward(self, frames: Any) -> Any:
            return self.layers(frames)

    def count(*_: Any) -> bool:
        watch.note(0, workers)
        return True

    policy = {"features_extractor_class": Body, "net_arch": []}
    A2C("CnnPolicy", sb3_envs(game, workers), n_steps=5, policy_kwargs=policy).learn(10**9, count)


def run_ppo(game: str, seconds: float) -> None:
    """PPO with the Atari settings of Schulman et al. 2017, and 4 epochs."""
    from stable_baselines3 import PPO

    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "clip_range": 0.1}
    model = PPO("CnnPolicy", sb3_envs(game, 8), 2.5e-4, ent_coef=0.01, seed=0, **settings)
    deadline = time.monotonic() + seconds
    model.learn(10**9, lambda *_: time.monotonic() < deadline)
    scores = [episode["r"] for episode in model.ep_info_buffer][-20:]
    print(f"PPO on {game}: {model.num_timesteps:,} steps in {seconds:g} s;", end=" ")
    print(f"the last {len(scores)} games average {statistics.fmean(scores):.1f}")


if __name__ == "__main__":
    run_ppo(sys.argv[1], float(sys.argv[2]))
