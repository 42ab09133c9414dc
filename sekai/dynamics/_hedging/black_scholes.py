"""A European option at zero interest (Black and Scholes, 1973).

`sign` is 1 for a call and -1 for a put. `deviation` is the volatility times the root of the years left; at
zero, the value is the payoff. Tensors broadcast.
"""

import math

import torch
from torch import Tensor

# Stands in for a deviation of zero. It moves no value by a visible amount, and keeps `d1` finite in float32.
_SMALLEST_DEVIATION = 1e-15


def value(sign: int, price: Tensor, strike: Tensor | float, deviation: Tensor) -> Tensor:
    """In the currency of `price`."""
    d1 = _d1(price, strike, deviation)
    return sign * (price * _normal_cdf(sign * d1) - strike * _normal_cdf(sign * (d1 - deviation)))


def delta(sign: int, price: Tensor, strike: Tensor | float, deviation: Tensor) -> Tensor:
    """The derivative of `value` by `price`."""
    return sign * _normal_cdf(sign * _d1(price, strike, deviation))


def gamma(price: Tensor, strike: Tensor | float, deviation: Tensor) -> Tensor:
    """The derivative of `delta` by `price`, which a call and a put share."""
    density = torch.exp(-_d1(price, strike, deviation).square() / 2) / math.sqrt(2 * math.pi)
    return density / (price * deviation.clamp(min=_SMALLEST_DEVIATION))


def _d1(price: Tensor, strike: Tensor | float, deviation: Tensor) -> Tensor:
    return torch.log(price / strike) / deviation.clamp(min=_SMALLEST_DEVIATION) + deviation / 2


def _normal_cdf(x: Tensor) -> Tensor:
    """Unlike `torch.special.ndtr`, this keeps its digits far out of the money."""
    return torch.erfc(x * -math.sqrt(0.5)) / 2
