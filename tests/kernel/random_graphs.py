"""Random functions of tensors. Their values are small whole numbers, so that every result is exact."""

import math
import random

import torch

from sekai._tensors.scan import scan

DTYPES = [torch.float32, torch.float64, torch.int64, torch.int32]
SIZES = [1, 2, 3, 5, 8, 17, 43]


def axis_of(x, rng):
    return rng.randrange(1, x.ndim)


def places_in(x, axis):
    return x.long().abs() % x.shape[axis]


def looped(x, y, rng):
    last, rows = scan(lambda total, row: (total * 2 % 5 + row, total - row), x[:, 0], x)
    return rng.choice([last, rows])


def joined(x, y, rng):
    axis = axis_of(x, rng)
    return torch.cat(
        [x.narrow(axis, 1, x.shape[axis] - 1), -x.narrow(axis, 0, 1), x][: rng.choice([2, 3])], axis
    )


def with_each(x, y, rng):
    """Broadcasts one env's number, from another tensor."""
    return x - y.flatten(1)[:, -1].reshape(-1, *[1] * (x.ndim - 1))


# Each takes two tensors with an axis beside the envs', and makes all its choices with `rng`.
OPERATIONS = [
    lambda x, y, rng: x * x - rng.randrange(9),
    lambda x, y, rng: torch.where(x > x.amin(axis_of(x, rng), keepdim=True), x, -1),
    lambda x, y, rng: x.to(rng.choice(DTYPES)),
    lambda x, y, rng: ((x > 0) ^ (x % 2 == 0)).to(x.dtype),
    lambda x, y, rng: x.sum(axis_of(x, rng), keepdim=rng.random() < 0.5),
    lambda x, y, rng: x.cumsum(axis_of(x, rng)),
    lambda x, y, rng: x.transpose(1, -1),
    lambda x, y, rng: x.flatten(1),
    lambda x, y, rng: x.select(axis := axis_of(x, rng), rng.randrange(x.shape[axis])),
    lambda x, y, rng: x[..., rng.randrange(x.shape[-1]) :: rng.choice([1, 2, 3])],
    lambda x, y, rng: torch.stack([x, x + 1, -x][: rng.choice([1, 2, 3])], rng.randrange(1, x.ndim + 1)),
    lambda x, y, rng: x[..., None] + y.flatten(1)[:, :5].reshape(len(y), *[1] * (x.ndim - 1), -1),
    lambda x, y, rng: x.gather(axis := axis_of(x, rng), places_in(x, axis)),
    lambda x, y, rng: x.scatter_add(axis := axis_of(x, rng), places_in(x, axis), x),
    lambda x, y, rng: torch.arange(7 * (k := rng.choice(SIZES[:4]))).reshape(7, k)[x.long() % 7],
    lambda x, y, rng: x + x.sum(0) % 3,
    lambda x, y, rng: x.amax(0) - x,
    lambda x, y, rng: x.sort(axis_of(x, rng)).values,  # which has no rule
    lambda x, y, rng: x.movedim(0, -1).neg().movedim(-1, 0),
    looped,
    joined,
    with_each,
]


def random_function(seed):
    """The same seed makes the same choices at any number of envs."""

    def function(*inputs):
        rng, tensors = random.Random(seed), list(inputs)
        for _ in range(rng.randrange(4, 16)):
            result = rng.choice(OPERATIONS)(rng.choice(tensors[-3:]), rng.choice(tensors), rng)
            result = result.clamp(-20, 20) if rng.random() < 0.5 else result % 11
            if math.prod(result.shape[1:]) <= 3000 and result.ndim <= 5:
                tensors.append(result if result.ndim > 1 else result[:, None])
        return {
            place: tensors[place] for place in (-1, rng.randrange(len(tensors)), rng.randrange(len(tensors)))
        }

    return function


def random_inputs(seed):
    rng, generator = random.Random(-seed), torch.Generator().manual_seed(seed)
    envs = rng.choice([1, 2, 3, 15, 16, 17, 31, 32, 50])
    shapes = [(envs, *rng.choices(SIZES, k=rng.choice([1, 1, 2]))) for _ in range(2)]
    return [torch.randint(-9, 10, shape, generator=generator).to(rng.choice(DTYPES)) for shape in shapes]
