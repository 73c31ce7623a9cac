"""`Learner`: an agent, its env and its run, behind a few calls."""
