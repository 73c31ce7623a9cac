"""Train two agents that must meet, or two that play tic-tac-toe against each other.

train.py meeting --algorithm a3c --steps 1e4
train.py tictactoe --steps 5e4
"""

import dataclasses
import logging
import shlex
import sys
from datetime import datetime
from typing import Literal

from asyncrl import WorkerError, multiagent, presets, utils
from asyncrl.config import ScriptFlags, setting


def make_meeting(index, test):
    from meeting import Meeting

    return Meeting()


def make_tictactoe(index, test):
    import pettingzoo
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    return turn_based_aec_to_parallel(pettingzoo.make("aec", "classic/tictactoe-v3"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ScriptFlags):
    left_out = ("synchronous", "max_updates", "eval_n_steps", "ray")

    game: Literal["meeting", "tictactoe"] = setting(dataclasses.MISSING, "the env", flag="")
    algorithm: Literal[*presets.ALGORITHMS] = setting("dqn", "of both agents")
    games: int = setting(1000, "for the last score")
    seed: int = setting(0, "the seed of the whole run", 0, 2**32 - 1)
    outdir: str | None = setting(None, "a new folder, or a run's", shown="one in results/")

    steps: int = 100_000
    eval_interval: int = 10_000
    eval_n_episodes: int = 100


def main():
    args = Flags.from_flags(Flags.parse(__doc__))
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    utils.set_random_seed(args.seed)
    outdir = args.outdir or f"results/{datetime.now():%Y%m%dT%H%M%S.%f}"

    is_contest = args.game == "tictactoe"
    make_env = make_tictactoe if is_contest else make_meeting
    env = make_env(0, True)
    players = (multiagent.ZeroSum if is_contest else multiagent.Independent)(env, args.algorithm)
    multiagent.train_async(
        outdir,
        make_env=make_env,
        players=players,
        resume=True,
        resume_command=shlex.join([sys.executable, *sys.argv, "--outdir", outdir]),
        **args.for_trainer() | {"processes": args.processes},
    )
    for player in env.possible_agents:
        others = [x for x in env.possible_agents if x != player and is_contest]
        scores = multiagent.evaluate(env, players, args.games, random_players=others)
        print(f"{player}: {scores[player]['mean']:.3f}" + " against a random player" * is_contest)


if __name__ == "__main__":
    try:
        main()
    except ImportError as error:
        sys.exit(f'error: {error}. Run pip install ".[pettingzoo,render]" in the asyncrl checkout.')
    except (ValueError, OSError, WorkerError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
