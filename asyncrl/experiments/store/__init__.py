"""A run's files: its folder, checkpoints, replay and mirror."""
