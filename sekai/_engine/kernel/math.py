"""exp, log, cos and their kin, for float32 and float64, in arithmetic that every vector unit has.

Each gives what torch does for NaN, infinities and zeros, and takes and gives subnormals. Errors are in ulp:
units in the last place of the exact result.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sekai._engine.kernel.ir import Register


class _Format(NamedTuple):
    integer: torch.dtype  # of the same size
    fraction_bits: int
    bias: int  # of the exponent
    # Parts that add up to each constant. All but the last are short, so that their multiples are exact.
    ln2: tuple[float, ...]
    pi: tuple[float, ...]
    terms: dict[str, int]  # of each series


_FORMATS = {
    torch.float32: _Format(
        torch.int32,
        23,
        127,
        (0.693359375, -2.1219444005469057e-4),
        (3.140625, 9.675025939941406e-4, 1.5099579909783765e-7),
        {"exp": 7, "log": 4, "sin": 6, "erfc": 10},
    ),
    torch.float64: _Format(
        torch.int64,
        52,
        1023,
        (0.6931471803691238, 1.9082149292705877e-10),
        (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21),
        {"exp": 13, "log": 10, "sin": 10, "erfc": 27},
    ),
}


def exp(x: Register) -> Register:
    """Within 1.5 ulp."""
    form = _FORMATS[x.dtype]
    power, rest = _split_exp(x, (form.bias + form.fraction_bits + 2) * -math.log(2))
    # Two factors reach subnormals and infinity, which no single power of two does.
    half = power.binary("lshr", 1)
    return (rest + 1) * _power_of_two(half, x) * _power_of_two(power - half, x)


def expm1(x: Register) -> Register:
    """exp(x) - 1, within 2.5 ulp."""
    power, rest = _split_exp(x, -40.0)
    half = _power_of_two(power - 1, x)  # the whole may overflow where the result does not
    return (abs(x) < 0.34).choose(rest.call("copysign", x), half.call("fmuladd", rest, half - 0.5) * 2)


def log(x: Register) -> Register:
    """Within 1.5 ulp."""
    limits = torch.finfo(x.dtype)

    def of_any_number() -> Register:
        scaled = _log_of_normal(x * 2.0**60) - 60 * math.log(2)
        special = x.equals(0).choose(x.code.constant(-math.inf, x.dtype), (x < 0).choose(math.nan, x))
        return ((x > 0) & (x < 1)).choose(scaled, special)

    return x.code.seldom(~((x >= limits.tiny) & (x <= limits.max)), of_any_number, _log_of_normal(x))


def log1p(x: Register) -> Register:
    """log(1 + x), within 2 ulp."""
    whole = x + 1
    lost = (x - (whole - 1)) / whole  # by rounding `whole`
    usual = whole.equals(1).choose(x, _log_of_normal(whole) + lost)
    special = whole.equals(0).choose(-math.inf, (whole < 0).choose(math.nan, whole))
    return ((whole > 0) & (whole < math.inf)).choose(usual, special)


def cos(x: Register) -> Register:
    """Within 2 ulp of 1. Beyond 1,000 radians it is the C library's."""
    return _wave(x, 0.5, "cos")


def sin(x: Register) -> Register:
    """Within 2 ulp of 1. Beyond 1,000 radians it is the C library's."""
    return x.equals(0).choose(x, _wave(x, 0.0, "sin"))


def tanh(x: Register) -> Register:
    """Within 3.5 ulp."""
    grown = expm1((abs(x) > 20).choose(20, abs(x)) * 2)
    return (grown / (grown + 2)).call("copysign", x)


def erfc(x: Register) -> Register:
    """Within 16 ulp."""
    size = (abs(x) > 28).choose(28, abs(x))
    # Rounding the square would cost digits in the exponential, so a head with an exact square is split off.
    form = _FORMATS[x.dtype]
    head = (size.bits_as(form.integer) & -(2 ** (form.fraction_bits // 2 + 1))).bits_as(x.dtype)
    series = _polynomial((size - 3) / (size + 3), _erfc_series(form.terms["erfc"]))
    tail = series / (size * 2 + 1) * exp((head - size) * (head + size)) * exp(-(head * head))
    return (x < 0).choose(-tail + 2, tail)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """The coefficients begin with the constant one."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x.call("fmuladd", total, coefficient)
    return total


def _rounded(x: Register) -> tuple[Register, Register]:
    """The whole number nearest `x`, and an integer whose low bits are that number's."""
    form = _FORMATS[x.dtype]
    shift = 1.5 * 2**form.fraction_bits  # adding it pushes the fraction out
    return x + shift - shift, (x + shift).bits_as(form.integer)


def _less_multiple(x: Register, count: Register, parts: tuple[float, ...]) -> Register:
    for part in parts:
        x = count.call("fmuladd", -part, x)
    return x


def _split_exp(x: Register, lowest: float) -> tuple[Register, Register]:
    """(n, r) with exp(x) = 2**n * (1 + r), where n is as `_rounded` gives it. Below `lowest`, x is that."""
    form = _FORMATS[x.dtype]
    highest = (form.bias + 1.4) * math.log(2)  # which overflows already
    x = (x < lowest).choose(lowest, x)
    x = (x > highest).choose(highest, x)
    count, power = _rounded(x * (1 / math.log(2)))
    small = _less_multiple(x, count, form.ln2)
    return power, small * _polynomial(small, [1 / math.factorial(k + 1) for k in range(form.terms["exp"])])


def _power_of_two(power: Register, like: Register) -> Register:
    form = _FORMATS[like.dtype]
    return (power + form.bias).binary("shl", form.fraction_bits).bits_as(like.dtype)


def _log_of_normal(x: Register) -> Register:
    """With x = 2**n * (1 + f) and f near 0, log(1 + f) is 2 atanh(f / (2 + f)), whose series is short."""
    form, code = _FORMATS[x.dtype], x.code
    root, one = (code.constant(number, x.dtype).bits_as(form.integer) for number in (math.sqrt(0.5), 1.0))
    bits = x.bits_as(form.integer) + (one - root)
    power = (bits.binary("lshr", form.fraction_bits).to(torch.int32) - form.bias).to(x.dtype)
    f = ((bits & 2**form.fraction_bits - 1) + root).bits_as(x.dtype) - 1
    ratio = f / (f + 2)
    series = ratio * ratio * _polynomial(ratio * ratio, [2 / (2 * k + 3) for k in range(form.terms["log"])])
    correction = ratio.call("fmuladd", series - f, power * form.ln2[1])
    return power.call("fmuladd", form.ln2[0], f + correction)


def _wave(x: Register, lead: float, name: str) -> Register:
    """sin(x + lead * pi), from the distance to the nearest zero."""
    form = _FORMATS[x.dtype]
    count, half_turns = _rounded(x.call("fmuladd", 1 / math.pi, lead))
    angle = _less_multiple(x, count - lead, form.pi)
    factors = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 1 + form.terms["sin"])]
    value = (angle * angle * angle).call("fmuladd", _polynomial(angle * angle, factors), angle)
    signed = value.bits_as(form.integer) ^ half_turns.binary("shl", 8 * x.dtype.itemsize - 1)
    return x.code.seldom(abs(x) > 1000, lambda: x.call(name), signed.bits_as(x.dtype))


@functools.cache
def _erfc_series(degree: int) -> list[float]:
    """(1 + 2 x) exp(x**2) erfc(x) is nearly flat in (x - 3) / (x + 3), so a polynomial in that fits it."""

    def flattened(place: float) -> float:
        x = 3 * (1 + place) / (1 - place)
        if x < 1:
            return (1 + 2 * x) * math.exp(x * x) * math.erfc(x)
        fraction = functools.reduce(lambda rest, k: x + k / 2 / rest, range(400, 0, -1), x)  # Laplace's
        return (1 + 2 * x) / (math.sqrt(math.pi) * fraction)

    places = np.polynomial.chebyshev.chebpts1(200)
    fitted = np.polynomial.chebyshev.chebfit(places, [*map(flattened, places)], degree)
    return np.polynomial.chebyshev.cheb2poly(fitted).tolist()
