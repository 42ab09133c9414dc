"""Vendors' order flow, translated into a `Recording`.

`sheets` parses each file into blocks of `cells`, and `lobster`, `databento` and `updates` each
give one kind of source its meaning, in the ticks and lots of a `grid`.
"""
