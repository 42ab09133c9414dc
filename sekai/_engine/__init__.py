"""What the fronts share: running a market for a batch of envs, and showing its parameters."""
