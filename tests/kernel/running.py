"""Running a plain function of tensors as a kernel."""

import torch

from sekai._engine.backends import as_tensors
from sekai._engine.kernel.call import Kernel
from sekai._engine.kernel.lowering import Cut
from sekai._tensors.trees import first_leaf

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-3, 1e10, -1e10, torch.inf, -torch.inf, torch.nan]


class Built:
    """`function(*tensors)`, where each has the env axis first. Its first call is not compared with torch."""

    def __init__(self, function, *example):
        def whole(state, shared, *given):
            return None, function(*given)

        with_comparison, Kernel._require_like_torch = Kernel._require_like_torch, lambda *_: None
        try:
            self.kernel = Kernel(whole, (), (None, (), example), len(first_leaf(example)), [as_tensors])
        finally:
            Kernel._require_like_torch = with_comparison
        self.cuts = [step.call.name for step in self.kernel.plan.steps if isinstance(step, Cut)]

    def __call__(self, *tensors):
        return self.kernel((), tensors)[0]


def assert_like_torch(function, *tensors, cuts=(), ulp=0):
    """Equal shapes, dtypes and values, and for floats equal NaNs and signs of zero. Returns the kernel."""
    built = Built(function, *tensors)
    assert built.cuts == list(cuts)
    found, expected = built(*tensors), function(*tensors)
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert found[name].is_contiguous(), name
        limits = torch.finfo(wanted.dtype) if wanted.is_floating_point() else None
        rtol = ulp * limits.eps if limits else 0
        atol = rtol * limits.tiny if limits else 0
        torch.testing.assert_close(
            found[name],
            wanted,
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=lambda text, at=name: f"{at}: {text}",
        )
    return built


def awkward(dtype):
    """[k] the values at which arithmetic goes wrong."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, 31, 32, 64, 100, -1, -2, -7, limits.min, limits.max]
        return torch.tensor([number for number in numbers if number >= limits.min], dtype=dtype)
    limits = torch.finfo(dtype)
    return torch.tensor([*SPECIAL, limits.tiny, limits.tiny / 8, -limits.tiny / 8, limits.max], dtype=dtype)


def every_pair(first, second):
    """Two tensors [k * l] with each of `first` [k] beside each of `second` [l]."""
    return first.repeat_interleave(len(second)), second.repeat(len(first))
