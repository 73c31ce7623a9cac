"""A run's settings, as keywords, flags and run.toml. It imports nothing slow: --help is quick."""

from asyncrl.config.parser import ScriptFlags
from asyncrl.config.run import RunConfig
from asyncrl.config.settings import setting

__all__ = ["RunConfig", "ScriptFlags", "setting"]
