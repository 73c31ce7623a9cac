"""A hook of your own: lower the entropy bonus in stages while A3C learns Pong."""

import logging
from typing import Any

import gymnasium as gym

from asyncrl.agents import A3C
from asyncrl.experiments import prepare_output_dir, train_agent_async
from asyncrl.presets import FastA3C
from asyncrl.wrappers.atari_wrappers import make_atari, wrap_deepmind


def halve_entropy_bonus(env: gym.Env[Any, Any], agent: A3C, step: int) -> None:
    """Runs after every step, in the worker that took it.

    It depends on the step alone, so it also holds after a resume.
    """
    agent.beta = 0.01 * 0.5 ** (step // 5_000)


def make_env(index: int, test: bool) -> gym.Env[Any, Any]:
    return wrap_deepmind(make_atari("Pong"), episode_life=not test, clip_rewards=not test)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    agent = FastA3C().make_agent(make_env(0, test=False))
    train_agent_async(
        prepare_output_dir({"env": "Pong"}, "results"),
        make_env=make_env,
        agent=agent,
        steps=12_000,
        eval_interval=None,
        global_step_hooks=[halve_entropy_bonus],
    )
    print(f"The entropy bonus ended at {agent.beta}")
