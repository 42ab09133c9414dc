"""Each operator's rule against torch."""

import math

import pytest
import torch

from sekai._engine.kernel import lowering
from sekai._engine.kernel.memory import Declined
from sekai._engine.kernel.operators import RULES
from sekai._tensors.scan import scan
from tests.kernel.running import Built, assert_like_torch, awkward, every_pair

FLOATS = [torch.float32, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def of_any_dtype(a, b):
    results = {
        name: getattr(torch, name)(a, b)
        for name in ["lt", "le", "gt", "ge", "eq", "ne", "add", "mul", "maximum", "minimum"]
    }
    results |= {name: getattr(torch, f"logical_{name}")(a, b) for name in ("and", "or", "xor")}
    results |= {"not": torch.logical_not(a), "isnan": a.isnan(), "where": torch.where(a > b, a, b)}
    results |= {"finite": a.nan_to_num(), "chosen": a.nan_to_num(2, math.inf, -3)}
    return results | {"masked": a.masked_fill(b == 0, 1), "above a half": a > 0.5, "flag": a.bool()}


def of_numbers(a, b):
    results = {
        name: getattr(torch, name)(a)
        for name in ["neg", "abs", "sign", "sgn", "relu", "floor", "ceil", "trunc", "round"]
    }
    results |= {"sub": a - b, "rsub": 3 - a, "twice": torch.add(a, b, alpha=2), "div": a / b}
    results |= {"less twice": torch.sub(a, b, alpha=2), "square": a**2, "cube": a**3, "itself": a**1}
    results |= {"clamp": a.clamp(1, 3), "crossed": a.clamp(3, 1), "by tensor": a.clamp(b, b + 1)}
    return results | {"at least": a.clamp_min(b), "at most": a.clamp_max(2), "promoted": a * 0.5}


def of_floats(a, b):
    results = {name: getattr(torch, name)(a) for name in ["sqrt", "rsqrt", "reciprocal"]}
    results |= {f"power {power}": a**power for power in (-1, 1.7)}
    results |= {"root": (a.abs() + 1) ** 0.5, "inverse root": (a.abs() + 1) ** -0.5, "of two": 2**a}
    return results | {
        "power": a.abs() ** b,
        "NaN bound": a.clamp(math.nan, 3),  # torch 2.11 ignores a NaN that is the only bound
        "remainder": a.clamp(-9, 9) % 1.5,
    }


def of_integers(a, b):
    divisor = torch.where((b == 0) | (b + 1 == 0), 5, b)
    results = {"floor": a // divisor, "rest": a % divisor, "trunc": a.div(divisor, rounding_mode="trunc")}
    results |= {"left": a << b, "right": a >> b, "by 3": a >> 3}
    return results | {"shl": torch.bitwise_left_shift(a, b), "shr": torch.bitwise_right_shift(a, b)}


def of_bits(a, b):
    return {"and": a & b, "or": a | b, "xor": a ^ b, "not": ~a}


def formulas_for(dtype):
    if dtype == torch.bool:
        return of_any_dtype, of_bits
    return of_any_dtype, of_numbers, *([of_floats] if dtype.is_floating_point else [of_integers, of_bits])


def all_of(functions):
    return lambda *given: {f"{one.__name__}: {k}": v for one in functions for k, v in one(*given).items()}


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
def test_arithmetic_on_awkward_values(dtype):
    a, b = every_pair(awkward(dtype).repeat(2), awkward(dtype).repeat(2))
    assert_like_torch(all_of(formulas_for(dtype)), a, b, ulp=2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_plain_arithmetic_rounds_as_torch_does_and_keeps_the_sign_of_zero(dtype):
    def plain(a, b):
        return {"sum": a * b + a, "quotient": a / b - b, "neg": -a, "abs": a.abs(), "floor": a.floor()}

    random = torch.randn(2, 500, dtype=dtype, generator=torch.Generator().manual_seed(0))
    a, b = (torch.cat(pair) for pair in zip(every_pair(awkward(dtype), awkward(dtype)), random, strict=True))
    found = assert_like_torch(plain, a, b)(a, b)
    for name, expected in plain(a, b).items():
        assert (found[name].signbit() == expected.signbit())[~expected.isnan()].all(), name


def test_the_smallest_integer_over_minus_one_wraps_where_the_processor_would_trap():
    smallest = torch.full((16,), -(2**63))
    results = Built(lambda a, b: (a // b, a % b), smallest, smallest)(smallest, torch.full((16,), -1))
    assert results[0].equal(smallest) and not results[1].any()


def test_conversions():
    def converted(*sources):
        targets = [*FLOATS, *INTEGERS, torch.bool]
        return {f"{x.dtype} to {dtype}": x.to(dtype) for x in sources for dtype in targets}

    whole = [awkward(dtype).repeat(9)[:18] for dtype in (*INTEGERS, torch.bool)]
    whole[0][:4] = torch.tensor([2**53 + 1, -(2**53) - 3, 2**31, -(2**40) - 1])
    fractions = [torch.linspace(0, 120.9, 18, dtype=dtype) for dtype in FLOATS]
    assert_like_torch(converted, *whole, *fractions)
    assert_like_torch(lambda x: {"float": x.float(), "flag": x.bool()}, awkward(torch.float64))
    assert_like_torch(lambda x: {"long": x.long(), "int": x.int()}, torch.linspace(-9.9, 9.9, 18))


def test_mixed_dtypes_are_promoted_as_in_torch():
    wide, whole = torch.tensor(0.1, dtype=torch.float64), torch.tensor(3)

    def mixed(x, counts, flags):
        results = {
            "narrow": x * wide,
            "compared": x >= wide,
            "whole": counts.int() + whole,
            "half": counts < 2.5,
        }
        return results | {
            "both": x + counts,
            "flag": flags * x,
            "count": flags + counts,
            "exp": counts.exp() > 3,
        }

    assert_like_torch(mixed, torch.full((20,), 0.1), torch.arange(20), torch.arange(20) % 2 == 0)


def moves(x):
    """For `x` [N, 4, k]."""
    results = {
        "permute": x.permute(0, 2, 1),
        "transpose": x.transpose(1, 2),
        "select": x[:, -1],
        "step": x[:, 1::2],
    }
    results |= {
        "flat": x.flatten(1),
        "flat across": x.transpose(1, 2).flatten(1),
        "split": x.unflatten(1, (2, 2)),
    }
    results |= {"unsqueeze": x[:, None], "squeeze": x[:, :1].squeeze(1), "expand": x[:, :1].expand(-1, 3, -1)}
    results |= {"unbind": x.unbind(1)[2], "pieces": x.split([1, 3], 1)[1], "chunk": x.split(3, 1)[1]}
    results |= {
        "cat": torch.cat([x, x[:, :0], -x[:, 1:]], 1),
        "cat last": torch.cat([x, x[..., :1].double()], 2),
    }
    results |= {
        "stack": torch.stack([x, 2 * x, x + 1], -1),
        "env second": torch.stack([x[:, 0, 0], x[:, 1, 0]]).t(),
    }
    results |= {"narrowed": torch.cat([x, x], 1).double(), "unfold": x.unfold(1, 2, 2), "none": x[:, 3:1]}
    results |= {"same": x.detach()[...], "zeros": torch.zeros_like(x), "ones": x.new_ones(len(x), 2)}
    results |= {
        "full": torch.full((len(x), 3), 7),
        "like": torch.full_like(x, 2) + x.new_full((len(x), 1, 1), 3),
    }
    return results | {
        "fresh": torch.zeros(len(x)) + torch.ones(len(x)) + x.new_zeros(len(x)) + torch.ones_like(x[:, 0, 0])
    }


def totals(x):
    """For `x` [N, 4, k]."""
    results = {
        "sum": x.sum(1),
        "kept": x.sum(-1, keepdim=True),
        "both": x.sum((1, 2)),
        "empty": x[:, :0].sum(1),
    }
    results |= {"amax": x.amax(2), "amin": x.amin((1, 2)), "whole": x.nan_to_num(0, 0, 0).long().amax(1)}
    results |= {
        "prod": x[:, :2].prod(1),
        "mean": x.mean(1),
        "cumsum": x.cumsum(2),
        "counts": (x > 0).cumsum(1),
    }
    return results | {
        "any": (x > 4).any(2),
        "all": (x > -4).all(1),
        "count": (x > 0).sum(2),
        "flag": (x > 4).amax(1),
    }


def over_envs(x):
    results = {"sum": x.sum(0), "all of it": x.sum(), "amax": x.amax((0, 1)), "amin": x.amin(0, keepdim=True)}
    results |= {
        "count": (x > 0).sum(0),
        "any": (x > 4).any(),
        "all": (x > -9).all(0),
        "ones": torch.ones_like(x).sum(0),
    }
    return results | {"centred": x - x.sum(0), "twice": (x - x.amax(0)).amin(0)}


def look_ups(x, places):
    """For `x` [N, 4, k], and `places` [N, 3] from 0 to 3."""
    table, mixing = torch.arange(4.0 * x.shape[2]).reshape(4, -1), torch.arange(8.0).reshape(4, 2)
    along = places[:, :, None].expand(-1, -1, x.shape[2])
    results = {
        "rows": table[places],
        "negative": table[places - 4],
        "cells": table[places, places[:, :1] % 2],
    }
    results |= {
        "columns": table.t()[:, places[:, 0]].t(),
        "int32": table[places.int()],
        "fixed": x[:, [3, 0]],
    }
    results |= {
        "gather": x.gather(1, along),
        "of a table": table[:, :3].gather(0, places % 4) if x.shape[2] > 2 else x,
    }
    results |= {"scatter": x.scatter(1, along[:, :1], 9.0), "from": x.scatter(1, along[:, :1], -x)}
    return results | {"add": x.scatter_add(1, along, x), "product": x[:, :, 0] @ mixing}


def in_a_loop(x):
    def step(carry, row):
        first, second = carry
        return (second, first + row * x[:, 0]), (first.sum(1), row > second)

    (first, second), (sums, flags) = scan(step, (x[:, 0], x[:, 1]), x)
    short = scan(lambda total, row: (total + row, total), x[:, 0, 0], x[:, :2, 0])
    return {
        "first": first,
        "second": second,
        "sums": sums,
        "flags": flags,
        "total": short[0],
        "short": short[1],
    }


def whole_numbers(envs, width, special=False):
    """[envs, 4, width] floats whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(envs * width)
    x = torch.randint(-5, 6, (envs, 4, width), generator=generator).float()
    for value in (math.nan, math.inf, -math.inf) if special else ():
        x[torch.rand(x.shape, generator=generator) < 0.02] = value
    return x


# One env has no env axis, a few take blocks of one, and 37 end in a block that overlaps. Widths from 4 on
# make the cells wide, and 71 leaves a rest after whole vectors.
SHAPES = [(1, 3), (1, 71), (5, 7), (37, 2), (37, 71)]


@pytest.mark.parametrize(("envs", "width"), SHAPES)
def test_operators_that_move_cells(envs, width):
    assert_like_torch(moves, whole_numbers(envs, width, special=True))


@pytest.mark.parametrize(("envs", "width"), SHAPES)
def test_totals_within_an_env_and_over_envs(envs, width):
    x = whole_numbers(envs, width, special=True)
    built = assert_like_torch(all_of([totals, over_envs]), x)
    finite = whole_numbers(envs, width)
    torch.testing.assert_close(built(finite), all_of([totals, over_envs])(finite), rtol=0, atol=0)


@pytest.mark.parametrize(("envs", "width"), SHAPES)
def test_look_ups_and_loops(envs, width):
    places = torch.randint(4, (envs, 3), generator=torch.Generator().manual_seed(0))
    assert_like_torch(lambda x, at: look_ups(x, at) | in_a_loop(x), whole_numbers(envs, width), places)


def test_a_long_float32_sum_loses_no_digits():
    x = torch.full((2, 100_000), 0.1)
    assert Built(lambda x: x.sum(1), x)(x).tolist() == [x[0].double().sum().float().item()] * 2


def test_every_rule_is_tested(monkeypatch):
    used = set()

    def noted(name):
        return lambda *args, **kwargs: (RULES[name](*args, **kwargs), used.add(name))[0]

    monkeypatch.setattr(lowering, "RULES", {name: noted(name) for name in RULES})
    monkeypatch.setattr("sekai._engine.kernel.native.machine_code", lambda *_: _NoCode())
    x, places = whole_numbers(2, 3), torch.zeros(2, 3, dtype=torch.int64)
    Built(all_of([moves, totals, *[lambda x: look_ups(x, x[:, 0].long() * 0)]]), x)
    Built(all_of(formulas_for(torch.float32)), x, x)
    Built(all_of(formulas_for(torch.int64)), places, places)
    in_test_math = {"exp", "expm1", "log", "log1p", "cos", "sin", "tanh", "erfc", "sigmoid"}
    without_values = {"empty", "empty_like", "new_empty"}
    assert RULES.keys() - used == in_test_math | without_values


class _NoCode:
    def __getitem__(self, name):
        return lambda *tables: 0


def test_an_operator_without_a_rule_or_across_envs_is_left_to_torch():
    wide = torch.arange(2000.0).reshape(500, 4) % 3

    def mixed(x):
        ranked, order = (2 * x).sort(dim=2, stable=True)
        results = {
            "sort": ranked + order,
            "along envs": x.cumsum(0) + 1,
            "as rows": (x.flatten(0, 1) * 2).view(x.shape),
        }
        results |= {
            "wide": x[:, 0, :1].expand(-1, 500) @ wide,
            "half": (x.bfloat16() * 2).float(),
            "index": torch.arange(len(x)) * 2,
        }
        return results | {"share": x / len(x), "pairs": (x[:, 0, 0] * x[:, 0, :1]).sum(1)}

    x = whole_numbers(19, 3)
    built = Built(mixed, x)
    assert {"sort", "cumsum", "view", "mm", "_to_copy", "arange", "div", "mul"} <= set(built.cuts)
    for given in (x, -x.flip(0)):
        torch.testing.assert_close(built(given), mixed(given), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("envs", [1, 21])
def test_a_product_with_a_wide_matrix_stays_in_the_kernel(envs, dtype):
    def whole(*shape):  # whose sums are exact in any order
        return torch.randint(-9, 10, shape, generator=generator).to(dtype)

    generator = torch.Generator().manual_seed(0)
    matrices = [whole(1, 16), whole(3, 17), whole(45, 40), whole(23, 45).T]

    def products(x):
        results = {str(matrix.shape): (x[:, : len(matrix)] + 1) @ matrix for matrix in matrices}
        in_turns = scan(lambda total, row: (total + row @ matrices[1], total), x[:, :17], x.view(-1, 15, 3))
        return results | {"in a loop": in_turns[0]}

    assert_like_torch(products, whole(envs, 45))


def test_a_batch_beyond_the_cache_is_fetched_ahead_and_gives_the_same_results():
    x = torch.arange(9001 * 300.0).view(9001, 300)
    built = assert_like_torch(lambda x: {"twice": x * 2, "odd": x[:, 0] % 2 == 1}, x)
    assert "llvm.prefetch" in built.kernel.plan.text


TABLE = torch.arange(5.0)


@pytest.mark.parametrize("envs", [1, 3, 21])
@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda at: TABLE[at], [-5, 4], [5, -6, 2**62, -(2**63)]),
        (lambda at: TABLE.expand(len(at), 5).gather(1, at[:, None]), [0, 4], [5, -1]),
        (lambda at: TABLE.expand(len(at), 5).scatter(1, at[:, None], 0.0), [0, 4], [5, -1, 2**40]),
        (lambda at: 7 // at, [-1, 3], [0]),
        (lambda at: 7 % at, [-1, 3], [0]),
    ],
    ids=["index", "gather", "scatter", "floor_divide", "remainder"],
)
def test_a_bad_index_or_divisor_in_any_env_fails_the_call_just_where_torch_raises(envs, function, good, bad):
    built = Built(function, torch.ones(envs, dtype=torch.int64))
    for env in {0, envs - 1}:
        for value in (*bad, *good):
            given = torch.ones(envs, dtype=torch.int64)
            given[env] = value
            if value in good:
                assert built(given).equal(function(given))
                continue
            with pytest.raises((IndexError, RuntimeError)):
                function(given)
            with pytest.raises(Declined):
                built(given)


@pytest.mark.parametrize(
    "other",
    [
        torch.ones(3, 1),
        torch.ones(4, 2),
        torch.ones(3, 2).double(),
        torch.ones(3, 2, device="meta"),
        [[1.0] * 2] * 3,
    ],
    ids=["narrower", "longer", "dtype", "device", "list"],
)
def test_an_argument_that_is_not_as_traced_is_declined(other):
    with pytest.raises(Declined):
        Built(torch.neg, torch.ones(3, 2))(other)


def test_an_argument_may_have_any_strides():
    x = whole_numbers(20, 4)
    built = Built(torch.neg, x)
    assert all(
        built(y).equal(-y) for y in (x.transpose(1, 2), x[:1].expand(20, 4, 4), x.repeat(2, 1, 1)[::2])
    )
