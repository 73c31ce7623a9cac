"""Many runs at once: studies, their reports, and searches for settings."""
