"""Measuring a run: the arithmetic behind `metrics`, and the wrapper that records them."""
