"""MarketMaking-v0 and its optimum."""
