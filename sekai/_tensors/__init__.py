"""Tools for tensors that know nothing of markets: trees, loops and random streams."""
