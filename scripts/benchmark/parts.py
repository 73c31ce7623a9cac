"""Where a step's CPU time goes, without the worker's loop: the least of several slices."""

import time
from functools import partial
from typing import Any

import numpy as np
import small_networks
import torch
from main import print_table

from asyncrl.episodes import Player
from asyncrl.experiments.workers.batching import AllAtOnce, Together
from asyncrl.experiments.workers.vector_player import VectorPlayer
from asyncrl.presets import FastA3C

SLICES, SECONDS = 8, 0.25
clock = time.thread_time


def single_step(agent: Any, player: Player) -> list[float]:
    """The steps taken, and the seconds of acting, of the env, and of learning."""
    start = clock()
    action, acted = agent.act(player.obs, player.info), clock()
    (reward, done, reset, _), stepped = player.step(action), clock()
    agent.observe(player.obs, reward, done, reset, player.info)
    learned = clock()
    if player.needs_reset:
        player.reset()
    return [1, acted - start, stepped - acted + clock() - learned, learned - stepped]


def batch_step(actor: Together, players: list[Player]) -> list[float]:
    start, results = clock(), []
    actions, acted = actor.act(), clock()
    for player, action in zip(players, actions, strict=True):
        reward, done, reset, _ = player.step(action)
        results.append((player.obs, reward, done, reset))
        if player.needs_reset:
            player.reset()
    stepped = clock()
    actor.observe(results)
    return [len(players), acted - start, stepped - acted, clock() - stepped]


def vector_step(actor: AllAtOnce, player: VectorPlayer) -> list[float]:
    numbers, start = range(len(player.envs)), clock()
    actions, acted = actor.act(numbers), clock()
    (steps, _), stepped = player.step(actions), clock()
    actor.observe(steps, numbers)
    return [len(numbers), acted - start, stepped - acted, clock() - stepped]


def measure(agent: Any, envs: list[Any]) -> list[str]:
    if hasattr(envs[0], "num_envs"):
        players: list[Any] = [VectorPlayer(envs[0], agent)]
        step = partial(vector_step, AllAtOnce(agent, players[0]), players[0])
    else:
        players = [Player(env, None, agent) for env in envs]
        together = partial(batch_step, Together(agent, players), players)
        step = together if len(envs) > 1 else partial(single_step, agent, players[0])
    agent.env_count = getattr(envs[0], "num_envs", len(envs))
    for seed, player in enumerate(players):
        player.reset(seed)
    slices = []
    for _ in range(SLICES):
        rows, end, updates = [], clock() + SECONDS, agent.updates_made
        while clock() < end or agent.is_mid_rollout() or agent.updates_made == updates:
            rows.append(step())
        steps, *seconds = np.sum(rows, axis=0)
        slices.append([1e6 * x / steps for x in (*seconds, sum(seconds))])
    return [f"{x:,.1f}" for x in min(slices, key=lambda x: x[-1])]


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    jobs = {"1 CartPole": ("one", 1), "16 CartPoles": ("batch", small_networks.ENVS)}
    jobs |= {"A vector of 256": ("vector", 1), "IMPALA's network on Pong": ("impala", 1)}
    rows = []
    for label, (job, count) in jobs.items():
        envs = [small_networks.make_env(job) for _ in range(count)]
        rows.append([label, *measure(small_networks.make_agent(job, "compiled"), envs)])
    rows.append(["The fast preset on Pong", *measure(FastA3C().make_agent(envs[0]), envs)])
    print_table(["Microseconds a step", "Act", "Env", "Learn", "All"], rows)


if __name__ == "__main__":
    main()
