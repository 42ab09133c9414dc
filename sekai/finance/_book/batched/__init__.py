"""Many order books of fixed capacity, as tensor operations."""
