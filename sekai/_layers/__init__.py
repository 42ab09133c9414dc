"""The arithmetic of the wrappers, written once in torch for all three fronts."""
