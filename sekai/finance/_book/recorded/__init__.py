"""Recorded order flow: every source becomes a `Recording`, which `tables` and `fills` replay."""
