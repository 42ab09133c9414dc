"""What the search for free money draws for a market, and the random choices that it draws with."""

import math
from typing import NamedTuple


class Case(NamedTuple):
    parameters: dict
    bound: float  # on the expected return of an episode, under any policy


def pick(rng, *options):
    return options[rng.integers(len(options))]


def log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))
