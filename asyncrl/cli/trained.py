"""The trained agent that `eval` and `watch` play."""

import argparse
from pathlib import Path
from typing import Any

from asyncrl.episodes import Player
from asyncrl.learner.compiled_policy import has_policy
from asyncrl.learner.experiment import Experiment
from asyncrl.learner.stored_settings import find_run
from asyncrl.storage.saved_agent import numbered_saves
from asyncrl.study.reporting.scoring import seed_games


def load_trained(args: argparse.Namespace) -> Experiment:
    source = Path(args.run).expanduser()
    if args.last:
        if not (saves := numbered_saves(find_run(source)[0])):
            raise ValueError(f"{source} has no checkpoint yet; leave --last out.")
        source = saves[0][1]
    trained = Experiment.load(source, args.env, named_parts(args), dict(args.env_args))
    if args.max_episode_len:
        trained.make_env.max_episode_len = args.max_episode_len
    if args.sample is not None and has_policy(trained.agent):
        trained.agent.act_deterministically = not args.sample
    elif args.sample:
        raise ValueError("A Q-learner has no policy to draw from; leave --sample out.")
    return trained


def named_parts(args: argparse.Namespace) -> dict[str, Any]:
    flags = {name: vars(args).get(name) for name in ("model", "encoder", "hook")}
    return dict(args.agent) | {name: value for name, value in flags.items() if value}


def start_playing(env: Any, agent: Any, seed: int | None) -> Player:
    player = Player(env, max_episode_len=None, agent=agent)
    player.reset(seed_games(seed))
    return player
