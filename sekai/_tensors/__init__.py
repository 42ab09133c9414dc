"""Tools for tensors that know nothing of markets: trees, memory layout, loops and random streams."""
