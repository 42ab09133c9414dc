"""The markets that hold weights: Trading-v0, Portfolio-v0 and Market-v0."""
