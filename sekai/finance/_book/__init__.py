"""Limit order books: `exact` is one book in Python, and `batched` is many as tensors."""
