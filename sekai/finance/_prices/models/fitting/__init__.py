"""Estimators, each of which turns a price history into the arguments of a model's constructor.

SciPy is slow to import, so a model imports its estimator on the first call of `fit`.
"""
