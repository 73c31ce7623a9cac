"""The `asyncrl` command. Each of its commands imports what it needs only when it runs."""
