"""The markets in recorded order flow: BookReplay-v0 and ExecutionReplay-v0."""
