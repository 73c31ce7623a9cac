"""The memory that a million Atari transitions take, and how an update's time depends on them."""

import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from dqn_trials import make_agent
from main_job import make_env

import asyncrl
from asyncrl.replay_buffers import PrioritizedReplayBuffer

CAPACITY, PLAYED = 10**6, 10_000
PRETRAINED = Path(__file__).parents[2] / "examples/atari/pretrained/Breakout"


def play(is_expert: bool) -> list[tuple[Any, ...]]:
    """Steps of Breakout, as the arguments of `append`."""
    env, steps = make_env(0, False), []
    env.action_space.seed(0)
    expert = asyncrl.Learner("a3c", "Breakout").agent
    expert.load(PRETRAINED)
    obs, _ = env.reset(seed=0)
    with expert.eval_mode():
        for _ in range(PLAYED):
            action = expert.act(obs) if is_expert else env.action_space.sample()
            after, reward, done, cut, _ = env.step(action)
            steps.append(((obs, action, reward, after), done))
            obs = env.reset()[0] if done or cut else after
    return steps


def report_memory(steps: list[tuple[Any, ...]]) -> None:
    """The same games over and over, until the ring has gone past its end."""
    buffer = PrioritizedReplayBuffer(CAPACITY)
    for _ in range(CAPACITY // PLAYED * 11 // 10):
        for step, done in steps:
            buffer.append(*step, is_state_terminal=done)
    buffer.sample(32)
    used = os.fstat(buffer._arena.descriptor).st_blocks * 512
    print(f"{len(buffer):,} prioritized transitions of random Breakout take {used / 1e9:.2f} GB")


def report_update_times(games: dict[str, list[tuple[Any, ...]]]) -> None:
    agents = {}
    for player, steps in games.items():
        for backend in ("compiled", "torch"):
            scaling = asyncrl.nn.InputNormalization(scale=1 / 255)
            agents[player, backend] = agent = make_agent(
                asyncrl, "Breakout", scaling, backend=backend
            )
            for step, done in steps:
                agent.replay_buffer.append(*step, is_state_terminal=done)
    times: dict[Any, list[float]] = {key: [] for key in agents}
    for _ in range(5):
        for key, agent in agents.items():
            for _ in range(10):
                start = time.perf_counter()
                agent._update()
                times[key].append(time.perf_counter() - start)
    for (player, backend), seconds in times.items():
        print(
            f"An update from {player} games, {backend}: {1000 * statistics.median(seconds):.1f} ms"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    games = {"random": play(is_expert=False), "an expert's": play(is_expert=True)}
    report_update_times(games)
    report_memory(games["random"])
