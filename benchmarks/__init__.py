"""Times every market and front beside hand-written NumPy: `python -m benchmarks`."""
