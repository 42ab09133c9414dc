"""SignalTrading-v0 and its optimum."""
