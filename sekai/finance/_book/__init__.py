"""Limit order books: `exact` is one book in Python, and `batched` is many as tensors.

What a trader may do, earns and sees is the same in each, and is written once, in the modules beside them.
"""
