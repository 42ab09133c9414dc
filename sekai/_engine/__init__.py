"""What the three kinds of env share: running a market for a batch of envs, and showing its parameters."""
