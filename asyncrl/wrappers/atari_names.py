"""The many spellings of an Atari game."""

import difflib
import re
from typing import NamedTuple

from ale_py import roms

_SPELLING = re.compile(r"(?:ALE/)?(.*?)(NoFrameskip|Deterministic)?(?:-v([045]))?", re.I | re.S)
# The ROMs include these, but they need two players or do not load.
_UNPLAYABLE = {"combat", "joust", "maze_craze", "warlords"}


class Game(NamedTuple):
    rom: str
    sticky_probability: float


def find_game(env_id: str) -> Game:
    """Read `Breakout`, `space_invaders`, `BreakoutNoFrameskip-v4` or `ALE/Breakout-v5`."""
    match = _SPELLING.fullmatch(env_id.strip())
    assert match is not None  # Every part of the pattern is optional.
    name, version = _squash(match[1]), match[3]
    games = {_squash(rom): rom for rom in roms.get_all_rom_ids() if rom not in _UNPLAYABLE}
    if name not in games:
        near = [title(games[key]) for key in difflib.get_close_matches(name, games, cutoff=0.5)]
        advice = f"Did you mean {' or '.join(near)}?" if near else "Try Breakout or Pong."
        raise ValueError(f"There is no Atari game {env_id!r}. {advice}")
    modern = version is None and env_id.strip().upper().startswith("ALE/")
    return Game(games[name], 0.25 if modern or version in ("0", "5") else 0.0)


def title(rom: str) -> str:
    return rom.title().replace("_", "")


def _squash(name: str) -> str:
    return re.sub(r"[\s_*'.-]", "", name).lower()
