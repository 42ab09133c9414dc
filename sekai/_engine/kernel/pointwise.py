"""The rules of the operators that work cell by cell."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sekai._engine.kernel import math as functions
from sekai._engine.kernel.ir import Register
from sekai._engine.kernel.values import NoRule, Value, filled, pointwise


def maximum(a: Register, b: Register) -> Register:
    """NaN if either is."""
    return ((a > b) | a.differs(a)).choose(a, b)


def minimum(a: Register, b: Register) -> Register:
    """NaN if either is."""
    return ((a < b) | a.differs(a)).choose(a, b)


def add(a: Register, b: Register, alpha: Any = 1) -> Register:
    """a + alpha * b. Bools add up to their union."""
    if alpha != 1:
        return b.call("fmuladd", alpha, a) if a.is_float else a + b * alpha
    return a | b if a.dtype == torch.bool else a + b


def multiply(a: Register, b: Register) -> Register:
    """a * b."""
    return a & b if a.dtype == torch.bool else a * b


def _divide(a: Register, b: Register, rounding_mode: str | None = None) -> Register:
    if rounding_mode is None:
        return a / b
    a.code.require(b.differs(0))
    # The processor traps on a divisor of 0, and on the smallest number over -1.
    negates = b.equals(-1) & int(b.dtype.is_signed)
    quotient = negates.choose(-a, a / (b.equals(0) | negates).choose(1, b))
    if rounding_mode == "trunc":
        return quotient
    return ((quotient * b).differs(a) & ((a ^ b) < 0)).choose(quotient - 1, quotient)


def _remainder(a: Register, b: Register) -> Register:
    if not a.is_float:
        return a - _divide(a, b, "floor") * b
    rest = a.binary("frem", b)
    return (rest.differs(0) & ((rest < 0) ^ (b < 0))).choose(rest + b, rest)


def _shift(a: Register, places: Register, left: bool = False) -> Register:
    """Too many places, or fewer than 0, shift everything out."""
    bits = 8 * a.dtype.itemsize
    fits = (places >= 0) & (places < bits)
    if left or not a.dtype.is_signed:
        return fits.choose(a.binary("shl" if left else "lshr", places & bits - 1), 0)
    return a.binary("ashr", fits.choose(places, bits - 1))


def _reciprocal(x: Register) -> Register:
    return x.code.constant(1, x.dtype) / x


def _whole(rounding: str, x: Register) -> Register:
    return x.call(rounding) if x.is_float else x


_POWERS: dict[float, Callable[[Register], Register]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.call("sqrt"),
    -0.5: lambda x: _reciprocal(x.call("sqrt")),
    -1: _reciprocal,
}
# Their operands are first converted to the dtype of the result.
_FORMULAS: dict[str, Callable[..., Register]] = {
    "add": add,
    "sub": lambda a, b, alpha=1: a - b if alpha == 1 else add(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: b - a if alpha == 1 else add(b, a, -alpha),
    "mul": multiply,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": _reciprocal,
    "sqrt": _POWERS[0.5],
    "rsqrt": _POWERS[-0.5],
    "maximum": maximum,
    "minimum": minimum,
    "relu": lambda x: (x < 0).choose(0, x),
    "sigmoid": lambda x: _reciprocal(functions.exp(-x) + 1),
    "round": partial(_whole, "roundeven"),
    **{name: partial(_whole, name) for name in ("floor", "ceil", "trunc")},
    **dict.fromkeys(["sign", "sgn"], lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    **dict.fromkeys(["bitwise_and", "logical_and"], operator.and_),
    **dict.fromkeys(["bitwise_or", "logical_or"], operator.or_),
    **dict.fromkeys(["bitwise_xor", "logical_xor"], operator.xor),
    **dict.fromkeys(["bitwise_not", "logical_not"], operator.invert),
    **dict.fromkeys(["__lshift__", "bitwise_left_shift"], partial(_shift, left=True)),
    **dict.fromkeys(["__rshift__", "bitwise_right_shift"], _shift),
}
_DEAR = {
    name: getattr(functions, name) for name in ("exp", "expm1", "log", "log1p", "cos", "sin", "tanh", "erfc")
}
_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
_COMPARISONS |= {"eq": Register.equals, "ne": Register.differs}


def cast(x: Any, dtype: torch.dtype) -> Value:
    """A value or a number, in `dtype`."""
    if not isinstance(x, Value):
        is_whole = not dtype.is_floating_point and dtype != torch.bool
        if is_whole and not torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max:
            raise NoRule
        return filled(x, (), dtype)
    return x if x.dtype == dtype else pointwise(lambda register: register.to(dtype), dtype, x)


def _by_formula(name: str, result: Value, *operands: Any, **options: Any) -> Value:
    if name in ("add", "sub", "rsub") and len(operands) == 3:
        *operands, options["alpha"] = operands  # type: ignore[assignment]
    rounds = name == "floor_divide" or options.get("rounding_mode")
    if (rounds and result.dtype.is_floating_point) or "decimals" in options:
        raise NoRule
    formula, cost = partial(_DEAR.get(name) or _FORMULAS[name], **options), 20 if name in _DEAR else 1
    return pointwise(formula, result.dtype, *[cast(x, result.dtype) for x in operands], cost=cost)


def _compare(name: str, result: Value, a: Value, b: Any) -> Value:
    def like(x: Any) -> Any:  # a tensor without axes has less say in the dtype
        return torch.empty((1,) * bool(x.shape), dtype=x.dtype, device="cpu") if isinstance(x, Value) else x

    dtype = torch.result_type(like(a), like(b))
    return pointwise(_COMPARISONS[name], torch.bool, cast(a, dtype), cast(b, dtype))


def _where(result: Value, condition: Value, a: Any, b: Any) -> Value:
    operands = cast(condition, torch.bool), cast(a, result.dtype), cast(b, result.dtype)
    return pointwise(Register.choose, result.dtype, *operands)


def _clamp(result: Value, x: Value, low: Any = None, high: Any = None) -> Value:
    x = cast(x, result.dtype)
    for bound, general, quick in (
        (low, maximum, lambda a, b: (a < b).choose(b, a)),
        (high, minimum, lambda a, b: (a > b).choose(b, a)),
    ):
        if bound is not None:
            may_be_nan = isinstance(bound, Value) or math.isnan(bound)
            x = pointwise(general if may_be_nan else quick, x.dtype, x, cast(bound, x.dtype))
    return x


def _nan_to_num(result: Value, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max

    def formula(a: Register) -> Register:
        a_or_high = a.equals(math.inf).choose(largest if posinf is None else posinf, a)
        finite = a.equals(-math.inf).choose(-largest if neginf is None else neginf, a_or_high)
        return a.equals(a).choose(finite, 0.0 if nan is None else nan)

    return pointwise(formula, x.dtype, x)


def _power(result: Value, base: Any, exponent: Any) -> Value:
    base = cast(base, result.dtype)
    if result.dtype != torch.bool and exponent in _POWERS:
        return pointwise(_POWERS[exponent], result.dtype, base)
    if not result.dtype.is_floating_point:
        raise NoRule
    return pointwise(lambda a, b: a.call("pow", b), result.dtype, base, cast(exponent, result.dtype), cost=50)


# Each takes a value with the result's shape and dtype, and then the operator's arguments.
RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_by_formula, name) for name in _FORMULAS | _DEAR},
    **{name: partial(_compare, name) for name in _COMPARISONS},
    "isnan": lambda result, x: _compare("ne", result, x, x),
    "nan_to_num": _nan_to_num,
    "where": _where,
    "masked_fill": lambda result, x, mask, value: _where(result, mask, value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda result, x, high: _clamp(result, x, None, high),
    "pow": _power,
}
