"""Training and testing on MMEngine: the runner, its loops, hooks and optimisers."""
