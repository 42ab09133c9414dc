"""The arithmetic of the wrappers, written once in torch for all three kinds of env."""
