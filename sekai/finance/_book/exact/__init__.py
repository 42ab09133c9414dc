"""The exact order book, its background flow, and the session in which traders meet them."""
