"""Recorded order flow: `reading` turns files into one form, and `tables` and `fills` replay that."""
