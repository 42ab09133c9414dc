"""The ways to run a pure function."""
