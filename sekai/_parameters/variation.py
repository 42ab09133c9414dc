"""Giving each env its own parameters: their values at a restart, and a market that holds them in a step."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.building import TakesVaried, constant_arguments
from sekai._parameters.values import LogUniform, PerEnv, Varied, varied_arguments
from sekai._tensors.portable import Portable, constant
from sekai._tensors.random import Draws, KeyedNoise, derive
from sekai.utils._fingerprint import fingerprint

Path = tuple[str | int, ...]  # the attributes, and the places in tuples, that lead from a market to a value
# A parameter's key is derived from the episode's at an index below this, far from those that others use.
_FIRST_CHILD = -(2**40)


class Parameters(NamedTuple):
    """What the varied parameters are in the running episodes of N envs."""

    values: dict[str, Tensor]  # by name, float64 [N] or [N, k]
    attributes: dict[str, Tensor]  # what the market and its parts read of them, in the env's dtype


class _Derivation(Portable):
    """How the part at `path` gets its constants from the values. Only those that differ are kept."""

    def __init__(self, path: Path, part: Any, names: Mapping[Varied, str]) -> None:
        given = constant_arguments(part)
        varied = {argument: value for argument, value in given.items() if isinstance(value, Varied)}
        self.path, self.names = path, {argument: names[value] for argument, value in varied.items()}
        self.plain = {argument: value for argument, value in given.items() if argument not in varied}
        # A constant has an env axis if its shape changes with the number of envs.
        two, three = (
            self._derived(part, {names[one]: constant([one.low] * count) for one in varied.values()})
            for count in (2, 3)
        )
        self.kept = tuple(name for name in two if two[name].shape != three[name].shape)

    def __call__(self, market: Any, values: Mapping[str, Tensor]) -> dict[Path, Tensor]:
        part = market
        for step in self.path:
            part = part[step] if isinstance(step, int) else getattr(part, step)
        constants = self._derived(part, values)
        return {path: constants[name] for name, path in zip(self.kept, self.targets(), strict=True)}

    def targets(self) -> list[Path]:
        """Where the kept constants go."""
        return [(*self.path, *name.split(".")) for name in self.kept]

    def _derived(self, part: Any, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        varied = {argument: values[name] for argument, name in self.names.items()}
        columns = {
            argument: value if value.ndim == 2 else value[:, None] for argument, value in varied.items()
        }
        return part._derive_constants(**self.plain, **columns)


class Variation(Portable):
    """The varied parameters of a market, or of a model alone. It is false if there are none.

    Attributes:
        varied: each parameter that is in use, by the name under which users see it.
        samplers: where its values come from.
    """

    _unused_in_graphs = ("varied",)

    def __init__(self, market: Any, dtype: torch.dtype = torch.float64) -> None:
        held = list(_held_in(market, ()))
        names = {varied: name for name, varied in varied_arguments(market).items()}
        for path, varied, part in held:
            _require_prepared(path, part)
            if varied not in names:  # a user's part need not keep its arguments under their own names
                names[varied] = _key(path) if _attribute(path) in names.values() else _attribute(path)
        in_use = {varied for _, varied, _ in held}
        self.varied = {name: varied for varied, name in names.items() if varied in in_use}
        self.samplers = {name: _Sampler(name, varied) for name, varied in self.varied.items()}
        self.dtype = dtype

        deriving = {path[:-1]: part for path, _, part in held if path[-1] in _derives_from(part)}
        self.derivations = tuple(_Derivation(path, part, names) for path, part in deriving.items())
        self.read_directly = tuple(
            (path, names[varied]) for path, varied, part in held if _attribute(path) in part.varying
        )
        self.places: dict[Any, Any] = {}  # nested as the market is, down to keys of `Parameters.attributes`
        derived = [path for derivation in self.derivations for path in derivation.targets()]
        for path in [*derived, *(path for path, _ in self.read_directly)]:
            level = self.places
            for step in path[:-1]:
                level = level.setdefault(step, {})
            level[path[-1]] = _key(path)

    def __bool__(self) -> bool:
        return bool(self.samplers)

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Constants are derived in float64, as those of a plain market are, and only then narrowed."""
        moved = super().to(device, torch.float64)
        moved.dtype = dtype
        return moved

    def shape_of(self, name: str) -> tuple[int, ...]:
        """The shape of the parameter `name` in one env."""
        return self.varied[name].low.shape

    def require_envs(self, count: int, what: str = "envs") -> None:
        """Refuse a `PerEnv` of another length."""
        for name, varied in self.varied.items():
            if isinstance(varied, PerEnv) and len(varied.values) != count:
                is_single_env = (count, what) == (1, "envs")
                hint = "; a sweep needs sekai.make_vec or make_tensor" if is_single_env else ""
                raise ValueError(
                    f"the PerEnv of {name} has {len(varied.values)} values, "
                    f"but there are {count} {what}{hint}"
                )

    def from_keys(self, keys: Tensor, envs: Tensor) -> dict[str, Tensor]:
        """The values for the episodes with `keys` [M], in the envs with the indices `envs` [M]."""
        return {name: sampler.from_keys(keys, envs) for name, sampler in self.samplers.items()}

    def from_generator(self, rng: np.random.Generator, envs: Tensor) -> dict[str, Tensor]:
        """The values for the envs with the indices `envs` [M], drawn from `rng`."""
        return {name: sampler.from_generator(rng, envs) for name, sampler in self.samplers.items()}

    def unchanged(self, before: "Variation", values: Mapping[str, Any]) -> dict[str, Any]:
        """The `values` that outlast a change of parameters: those varied here just as in `before`."""
        return {
            name: values[name]
            for name, varied in before.varied.items()
            if fingerprint(varied) == fingerprint(self.varied.get(name))
        }

    def parameters(self, market: Any, values: dict[str, Tensor]) -> Parameters | None:
        """`values` with all that follows from them. None if nothing is varied."""
        if not self.samplers:
            return None
        found = {path: values[name] for path, name in self.read_directly}
        for derivation in self.derivations:
            found.update(derivation(market, values))
        attributes = {
            _key(path): tensor.to(self.dtype) if tensor.is_floating_point() else tensor
            for path, tensor in found.items()
        }
        return Parameters(values, attributes)

    def applied(self, market: Any, parameters: Parameters | None) -> Any:
        """A copy of `market` that holds each env's own `parameters`; without any, `market` itself."""
        return market if parameters is None else _filled(market, self.places, parameters.attributes)


def _held_in(value: object, path: Path, part: Any = None) -> Iterator[tuple[Path, Varied, Any]]:
    """Each `Varied` that the pure functions of `value` can reach: its path, itself, and the part it is in."""
    if isinstance(value, Varied):
        yield path, value, part
    elif isinstance(value, Portable):
        unused = value._unused_in_graphs if value._is_built_in() else ()
        for name, item in vars(value).items():
            if name not in unused and name != "parameters":  # which only repeats a market's arguments
                yield from _held_in(item, (*path, name), value)
    elif type(value) is tuple:
        for place, item in enumerate(value):
            yield from _held_in(item, (*path, place), part)
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, Portable) and any(_held_in(item, path, part)):
                raise ValueError(
                    f"{type(part).__name__}.{_attribute(path)} holds a part whose parameters differ between "
                    "envs, which works only if it is held directly or in a tuple"
                )


def _require_prepared(path: Path, part: Any) -> None:
    """A user's own model or cost has had no bound checked, and expects no value for each env."""
    if not part._is_built_in() and _attribute(path) not in getattr(part, "_varied_names", ()):
        raise ValueError(
            f"{type(part).__name__}.{_attribute(path)} cannot differ between envs: only the parameters of "
            "markets, built-in models and built-in costs can; Randomized draws those of any model"
        )


def _derives_from(part: Portable) -> tuple[str, ...]:
    return part._constant_parameters() if isinstance(part, TakesVaried) else ()


def _attribute(path: Path) -> str:
    """The last attribute on `path`, after which there may be places in a tuple."""
    return next(step for step in reversed(path) if isinstance(step, str))


def _key(path: Path) -> str:
    return ".".join([str(step) for step in path])


def _filled(value: object, places: Any, attributes: Mapping[str, Tensor]) -> Any:
    if isinstance(places, str):
        return attributes[places]
    if isinstance(value, tuple):
        return tuple(
            _filled(item, places[place], attributes) if place in places else item
            for place, item in enumerate(value)
        )
    filled = object.__new__(type(value))  # by hand, as torch.compile cannot follow `copy.copy`
    for name, item in vars(value).items():
        object.__setattr__(filled, name, _filled(item, places[name], attributes) if name in places else item)
    return filled


class _Sampler(Portable):
    """The float64 values [M], or [M, k] for k values an env, that one parameter has in M envs.

    A draw depends on the episode's key and on `name` alone, so neither the market's noise nor the draws of
    another parameter shift when this one is varied.
    """

    varying = ("table", "child")

    def __init__(self, name: str, varied: Varied) -> None:
        self.table = constant(varied.values) if isinstance(varied, PerEnv) else None
        self.low, self.high = constant(varied.low), constant(varied.high)
        self.in_logs = isinstance(varied, LogUniform)
        self.child = _FIRST_CHILD - zlib.crc32(name.encode())
        self.noise = KeyedNoise(Draws(uniforms=varied.low.size))

    def from_keys(self, keys: Tensor, envs: Tensor) -> Tensor:
        if self.table is not None:
            return self.table[envs]
        return self._at(self.noise(derive(keys, self.child), None, torch.float64).uniforms)

    def from_generator(self, rng: np.random.Generator, envs: Tensor) -> Tensor:
        if self.table is not None:
            return self.table[envs]
        return self._at(torch.from_numpy(rng.random((len(envs), self.low.numel()))))

    def _at(self, uniforms: Tensor) -> Tensor:
        fractions = uniforms if self.low.ndim else uniforms[:, 0]
        if self.in_logs:
            values = self.low * torch.exp(fractions * (self.high.log() - self.low.log()))
        else:
            values = self.low + fractions * (self.high - self.low)
        return torch.minimum(values, self.high)  # rounding must not pass a bound that was validated
