"""Validation of arguments. Each function returns the clean value or raises a ValueError that names it."""

import math
import numbers
import sys
from collections.abc import Collection, Iterable, Sized
from typing import Any

import numpy as np

MAX_ENVS = 2**26
MAX_STEPS = 10**9
MAX_EPISODES = 10**7  # that one evaluation plays
MAX_ELEMENTS = 2**33
MAX_ELEMENT_SIZE = 250_000_000  # the numbers in one element of a space, one simulated path or one file
MAX_LOOPED_ELEMENTS = 10**9  # in the observations of all the single envs that a batch steps one by one
MAX_AGENT_ELEMENTS = 10**8  # in the observations of all the agents of one env
MAX_RECORDED_EPISODES = 10**7
MAX_NAMES = 10**6  # of fields, features or series in one argument
MAX_MAGNITUDE = 1e15  # so that the square of a parameter is finite in float32
MAX_SCALE = 1e30  # of a product of parameters, so that sums of it are finite in float32


class NotOneValue:
    """The base of `Uniform`, `LogUniform` and `PerEnv`, which these functions refuse."""


def _refuse_varied(name: str, value: object) -> None:
    if isinstance(value, NotOneValue):
        raise ValueError(f"{name} cannot differ between envs: it must be one value for all, got {value!r}")


def _scalar(value: Any) -> Any:
    """Unwrap a zero-dimensional array or tensor."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _fits_a_float(value: Any) -> bool:
    """Unlike `math.isfinite`, this takes an int of any size."""
    return abs(value) <= sys.float_info.max


def real(
    name: str,
    value: object,
    *,
    above: float | None = None,
    at_least: float | None = -MAX_MAGNITUDE,
    at_most: float | None = MAX_MAGNITUDE,
) -> float:
    """A finite number within the given bounds."""
    _refuse_varied(name, value)
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not _fits_a_float(value):
        raise ValueError(f"{name} must be a finite number, got {value!r:.80}")
    return float(reals(name, float(value), above=above, at_least=at_least, at_most=at_most))


def reals(
    name: str,
    values: object,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    max_ndim: int = 1,
) -> np.ndarray:
    """A read-only float64 copy of a number or a non-empty array, finite and within the given bounds."""
    _refuse_varied(name, values)
    try:
        array = np.asarray(values).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers, got {values!r:.80}") from None
    if array.ndim > max_ndim or array.size == 0:
        raise ValueError(f"{name} must be non-empty with at most {max_ndim} axes, got shape {array.shape}")
    rules = [("finite", np.isfinite(array))]
    if above is not None:
        rules.append((f"above {above:g}", array > above))
    if at_least is not None:
        rules.append((f"at least {at_least:g}", array >= at_least))
    if at_most is not None:
        rules.append((f"at most {at_most:g}", array <= at_most))
    for rule, obeyed in rules:
        if not obeyed.all():
            raise ValueError(f"{name} must be {rule}, got {array[~obeyed].flat[0]}")
    array.flags.writeable = False
    return array


def moderate(
    name: str, values: object, *, above: float | None = None, at_least: float = -MAX_MAGNITUDE
) -> np.ndarray:
    """`reals` for a parameter with one value or several, bounded as `real` bounds one."""
    return reals(name, values, above=above, at_least=at_least, at_most=MAX_MAGNITUDE)


def count(name: str, value: object, *, at_least: int = 1, at_most: int | None = None) -> int:
    """A whole number within the given bounds; 3.0 passes and 2.5 does not."""
    _refuse_varied(name, value)
    value = _scalar(value)
    whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole:
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}")
    if at_most is not None:
        size(name, value, at_most)
    return int(value)


def flag(name: str, value: object) -> bool:
    """True or False. Text is refused, because "False" is truthy."""
    value = _scalar(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """One of a few words."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def names(name: str, values: object) -> tuple[str, ...]:
    """Distinct names, from several, one or None."""
    given = () if values is None else (values,) if isinstance(values, str) else values
    length(name, given, MAX_NAMES)
    listed = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(one, str) for one in listed) or len(set(listed)) < len(listed):
        raise ValueError(f"{name} must be distinct names, got {values!r:.80}")
    return listed


def per_asset(name: str, values: Any, n_assets: int) -> None:
    """Refuse values that are neither one number nor one for each asset."""
    if np.ndim(values) and len(values) != n_assets:
        raise ValueError(
            f"{name} must be one number, or one for each of {n_assets} assets, got {len(values)}"
        )


def generator(rng: Any) -> None:
    """Refuse a seed, or anything else, where a NumPy generator belongs."""
    if not hasattr(rng, "standard_normal"):
        raise ValueError(f"rng must be a generator such as np.random.default_rng(0), got {rng!r:.80}")


def seed(value: object) -> int:
    """A seed: any whole number from zero up."""
    return count("seed", value, at_least=0)


def size(what: str, amount: float, limit: int, unit: str = "") -> None:
    """Refuse an absurd amount of memory or work, before any of it is spent."""
    if amount > limit:
        shown = f"{math.ceil(amount):,}" if amount < 10**21 else "more than 1e21"
        raise ValueError(f"{what} is {shown}{unit and ' '}{unit}, beyond the limit of {limit:,}")


def length(name: str, values: object, limit: int) -> None:
    """Refuse too long a sequence before it is copied. Anything that has no length passes."""
    if isinstance(values, Sized) and not isinstance(values, str) and getattr(values, "ndim", 1) > 0:
        size(f"the length of {name}", len(values), limit)


def elements(what: str, *sizes: int, at_most: int = MAX_ELEMENTS) -> None:
    """Refuse an array whose size, the product of `sizes`, is absurd, before it is allocated."""
    size(what, math.prod(map(int, sizes)), at_most, "numbers")


def scale(what: str, value: float) -> None:
    """Refuse parameters that are each in range, but whose product `value` would overflow float32."""
    if not value <= MAX_SCALE:
        raise ValueError(f"{what} is {value:.3g}, beyond the limit of {MAX_SCALE:g}; choose other units")
