"""Vendors' files: `files` finds and opens what a source names, for prices and order flow alike."""
