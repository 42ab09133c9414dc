"""Measuring a run: metrics, summaries, and the wrapper that records them."""
