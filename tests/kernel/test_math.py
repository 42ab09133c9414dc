"""Each function's error, as its docstring states it, against results of higher precision."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
import torch

from sekai._engine.kernel import math as functions
from tests.kernel.running import Built, awkward

# The error in ulp, and the range of arguments that give a normal result, in float32 and in float64.
BOUNDS = {
    "exp": (1.5, (-87, 88.7), (-708, 709.7)),
    "expm1": (2.5, (-50, 88.7), (-50, 709.7)),
    "log": (1.5, (0, 3e38), (0, 1e308)),
    "log1p": (2, (-1, 3e38), (-1, 1e308)),
    "tanh": (3.5, (-30, 30), (-30, 30)),
    "erfc": (16, (-6, 9), (-6, 26)),
    "cos": (2, (-1e6, 1e6), (-1e6, 1e6)),
    "sin": (2, (-1e6, 1e6), (-1e6, 1e6)),
}
every_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def arguments(low, high, dtype, count):
    """Spread evenly, spread over all magnitudes, and crowded around 0 and 1."""
    rng, smallest = np.random.default_rng(0), torch.finfo(dtype).tiny / 1000
    magnitudes = np.exp(rng.uniform(math.log(smallest), math.log(high), count)) * rng.choice([-1, 1], count)
    spread = [
        rng.uniform(low, high, count),
        magnitudes,
        rng.uniform(-2, 2, count),
        rng.uniform(-1000, 1000, count),
    ]
    x = torch.from_numpy(np.concatenate(spread)).to(dtype)
    return x[(x > low) & (x < high)]


def errors_in_ulp(name, x, found):
    if x.dtype == torch.float32:
        exact = getattr(scipy.special if name == "erfc" else np, name)(x.double().numpy())
        gaps = found.double().numpy() - exact
    else:
        with mpmath.workprec(100):
            precise = [getattr(mpmath, name)(mpmath.mpf(one)) for one in x.tolist()]
            gaps = np.array([float(own - one) for own, one in zip(found.tolist(), precise, strict=True)])
        exact = np.array(precise, float)
    size = np.ones_like(exact) if name in ("cos", "sin") else np.abs(exact)
    return np.abs(gaps) / np.spacing(size.astype(x.numpy().dtype))


@every_float
@pytest.mark.parametrize("name", BOUNDS)
def test_the_error_is_within_the_stated_bound(name, dtype):
    bound, *ranges = BOUNDS[name]
    assert f"ithin {bound} ulp" in getattr(functions, name).__doc__
    x = arguments(*ranges[dtype == torch.float64], dtype, 100_000 if dtype == torch.float32 else 600)
    assert errors_in_ulp(name, x, Built(getattr(torch, name), x)(x)).max() <= bound


def all_functions(x):
    return {name: getattr(torch, name)(x) for name in (*BOUNDS, "sigmoid")}


@every_float
def test_special_values_overflow_and_underflow_are_torchs(dtype):
    edges = [
        88.7,
        88.73,
        89.0,
        -87.4,
        -100.0,
        -104.5,
        709.7,
        709.8,
        -709.0,
        -740.0,
        -746.0,
        -1.0001,
        10.0,
        27.0,
    ]
    x = torch.cat([awkward(dtype), torch.tensor(edges, dtype=dtype)])
    found, limits = Built(all_functions, x)(x), torch.finfo(dtype)
    for name, expected in all_functions(x.double()).items():
        expected = expected.to(dtype)
        # torch's own sigmoid is 0 where its exponential overflows.
        atol = {"cos": limits.eps, "sin": limits.eps, "sigmoid": limits.tiny}.get(
            name, 2 * limits.tiny * limits.eps
        )
        torch.testing.assert_close(
            found[name], expected, rtol=10 * limits.eps, atol=atol, equal_nan=True, msg=name
        )
        assert (found[name].signbit() == expected.signbit())[expected == 0].all(), name


@every_float
def test_a_lane_does_not_feel_the_others_or_the_width_of_its_vector(dtype):
    x = torch.cat([awkward(dtype), torch.linspace(-3, 3, 15, dtype=dtype)])
    together, alone = Built(all_functions, x)(x), Built(all_functions, x[:1])
    for place in range(len(x)):
        expected = {name: values[place : place + 1] for name, values in together.items()}
        torch.testing.assert_close(alone(x[place : place + 1]), expected, rtol=0, atol=0, equal_nan=True)
