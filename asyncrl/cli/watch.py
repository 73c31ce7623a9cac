"""`asyncrl watch`."""

import argparse
import contextlib
import itertools
import os
import sys
from pathlib import Path

from asyncrl.cli.screens import ClosedError, Video, Window
from asyncrl.cli.trained import load_trained, start_playing
from asyncrl.wrappers.base import steps_per_second


def _draw_off_screen() -> None:
    """SDL complains if it finds no display. Under its "dummy" driver, some envs draw nothing."""
    if os.environ.get("SDL_VIDEODRIVER") == "dummy":
        del os.environ["SDL_VIDEODRIVER"]
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY"))):
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")


def run_watch(args: argparse.Namespace) -> None:
    if args.video:
        _draw_off_screen()
    trained = load_trained(args)
    agent, wanted, games = trained.agent, args.episodes or (args.video and 1), 0
    with trained.make_env(test=True, frames=True) as env, agent.eval_mode():
        fps = args.fps or steps_per_second(env)
        screen = (
            Video(Path(args.video).expanduser(), fps)
            if args.video
            else Window(fps, "add --video out.mp4")
        )
        with contextlib.closing(screen), contextlib.suppress(ClosedError):
            player = start_playing(env, agent, args.seed)
            screen.show(env, "Game 1")
            for step in itertools.count(1):
                reward, done, reset, game = player.step(agent.act(player.obs, player.info))
                agent.observe(player.obs, reward, done, reset, player.info)
                screen.show(env, f"Game {games + 1}, score {player.game_so_far().score:.5g}")
                if game:
                    games += 1
                    print(
                        f"Game {games} scored {game.score:.5g} in {game.steps:,} steps.", flush=True
                    )
                if games == wanted or step == args.max_steps:
                    break
                if player.needs_reset:
                    player.reset()
    if isinstance(screen, Video) and screen.is_black:
        raise ValueError(
            f"Every picture that the env drew was black, so {args.video} was not written. "
            "Check what its render gives with render_mode='rgb_array'."
        )
    if args.video:
        print(f"Wrote {args.video}.")
