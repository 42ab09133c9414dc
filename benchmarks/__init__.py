"""Times every market, as each kind of env, beside hand-written NumPy: `python -m benchmarks`."""
