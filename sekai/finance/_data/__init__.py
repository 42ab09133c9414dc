"""Price histories: `MarketData`, its time axis and splits, and reading it from files."""
