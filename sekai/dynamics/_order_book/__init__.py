"""LimitOrderBook-v0, and what the markets in any order book share."""
