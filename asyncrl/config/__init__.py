"""A run's settings, as flags and as run.toml. It imports nothing slow, so --help is quick."""
