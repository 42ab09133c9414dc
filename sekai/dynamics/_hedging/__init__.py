"""Hedging-v0 and its optimum."""
