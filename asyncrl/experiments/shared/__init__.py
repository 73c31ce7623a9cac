"""How a run's processes talk: counters, settings and queues in shared memory, and messages."""
