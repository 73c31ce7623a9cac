"""The caller's side of a run: it starts the workers, records what they report, and saves."""
