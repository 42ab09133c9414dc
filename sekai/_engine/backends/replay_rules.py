"""How torch's operators are spelled on Python numbers and on NumPy arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._tensors import internals

# An operator's template on numbers, and on arrays where that differs. NaN passes through as in torch.
_POINTWISE = {
    **{
        name: (f"{{0}} {sign} {{1}}",)
        for name, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()
    },
    **{
        name: (f"{{0}} {sign} {{1}}",)
        for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
    },
    **{name: (f"{{0}} {sign} {{1}}",) for name, sign in {"eq": "==", "ne": "!=", "bitwise_and": "&"}.items()},
    **{name: (f"{{0}} {sign} {{1}}",) for name, sign in {"bitwise_or": "|", "bitwise_xor": "^"}.items()},
    **{name: (f"{{0}} {sign} {{1}}",) for name, sign in {"__lshift__": "<<", "__rshift__": ">>"}.items()},
    **{
        name: (f"{name}({{0}})", f"np.{name}({{0}})")
        for name in ("exp", "expm1", "log", "log1p", "sqrt", "cos")
    },
    "erfc": ("erfc({0})", "erfc_of_array({0})"),
    "floor_divide": ("{0} // {1}",),
    "remainder": ("{0} % {1}",),
    "rsub": ("{1} - {0}",),
    "neg": ("-{0}",),
    "square": ("{0} * {0}",),
    "reciprocal": ("1 / {0}",),
    "isnan": ("{0} != {0}",),
    "abs": ("abs({0})",),
    "sign": ("({0} > 0) - ({0} < 0)", "np.sign({0})"),
    "bitwise_not": ("not {0}", "~{0}"),
    "where": ("{1} if {0} else {2}", "np.where({0}, {1}, {2})"),
    "maximum": ("{1} if {0} < {1} or {1} != {1} else {0}", "np.maximum({0}, {1})"),
    "minimum": ("{1} if {0} > {1} or {1} != {1} else {0}", "np.minimum({0}, {1})"),
    "at_least": ("{1} if {0} < {1} else {0}", "np.maximum({0}, {1})"),
    "at_most": ("{1} if {0} > {1} else {0}", "np.minimum({0}, {1})"),
    "clamp": ("{1} if {0} < {1} else {2} if {0} > {2} else {0}", "np.minimum(np.maximum({0}, {1}), {2})"),
}
_MANY = 256
_HAS_VECTOR_TAN = torch.backends.cpu.get_cpu_capability() == "AVX512"
REDUCTIONS = {"sum": "add", "amax": "maximum", "amin": "minimum"}
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach"}
MOVES = _RESHAPES | {
    "permute",
    "t",
    "transpose",
    "slice",
    "select",
    "unbind",
    "expand",
    "cat",
    "stack",
    "clone",
}
SHAPE_ONLY = {
    form.format(kind) for form in ("{}_like", "new_{}") for kind in ("zeros", "ones", "full", "empty")
}


def as_tensor(array: Any) -> Tensor:
    """torch takes neither a NumPy scalar nor a broadcast view, which is read-only."""
    return torch.from_numpy(array if array.ndim and array.flags.writeable else np.array(array))


def _erfc_of_array(array: Any) -> np.ndarray:
    """NumPy has none."""
    return torch.erfc(as_tensor(np.asarray(array))).numpy()


NAMES = {"np": np, "array": np.array, "as_tensor": as_tensor, "erfc_of_array": _erfc_of_array} | {
    name: getattr(math, name)
    for name in ("exp", "expm1", "log", "log1p", "sqrt", "cos", "erfc", "inf", "nan")
}


class Call(NamedTuple):
    """One operator's arguments."""

    positional: Sequence[Any]
    keywords: dict[str, Any]
    named: dict[str, Any]  # all of them, defaults too
    operands: Sequence[Any]  # those that a template takes


def canonical(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, Call]:
    """The name of the rule for this call; a form that no rule covers gets a name that none has."""
    name, schema = func.overloadpacket.__name__, internals.schema(func).arguments
    named = (
        {a.name: a.default_value for a in schema}
        | dict(zip((a.name for a in schema), args, strict=False))
        | kwargs
    )
    operands = list(args)
    if name == "clamp":
        bounds = {
            rule: named[key]
            for rule, key in (("at_least", "min"), ("at_most", "max"))
            if named[key] is not None
        }
        name, operands = name if len(bounds) == 2 else next(iter(bounds)), [args[0], *bounds.values()]
        if args[0].is_floating_point():
            operands = [x if isinstance(x, Tensor) else float(x) for x in operands]
    elif name == "pow" and not isinstance(args[1], Tensor) and args[1] == 2:
        name = "square"
    elif (
        named.get("alpha", 1) != 1
        or named.get("rounding_mode")
        or (name in ("sum", "view") and named.get("dtype"))
    ):
        name = "other"
    return name, Call(args, kwargs, named, operands)


def tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among an operator's arguments, also those in lists."""
    items = (
        item for arg in (*args, *kwargs.values()) for item in (arg if type(arg) in (list, tuple) else [arg])
    )
    return [item for item in items if isinstance(item, Tensor)]


def in_torch(func: Any, call: Call) -> Callable[..., list[np.ndarray]]:
    """An operator that has no rule, as a function of arrays in place of `tensors_in` its arguments."""

    def swapped(value: Any, swap: Callable[[Any], Any]) -> Any:
        return [swapped(item, swap) for item in value] if type(value) in (list, tuple) else swap(value)

    names, count = list(call.keywords), len(call.positional)
    blanks = swapped(
        [*call.positional, *call.keywords.values()], lambda x: Tensor if isinstance(x, Tensor) else x
    )

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        tensors = map(as_tensor, arrays)
        values = swapped(blanks, lambda x: next(tensors) if x is Tensor else x)
        result = func(*values[:count], **dict(zip(names, values[count:], strict=True)))
        return [tensor.numpy() for tensor in ([result] if isinstance(result, Tensor) else result)]

    return run


def literal(value: Any) -> str:
    """A number as source."""
    return f"({value!r})" if value < 0 else repr(value)


def number_template(name: str, call: Call, result: Tensor) -> str | None:
    """A pointwise operator on Python numbers, which are as wide as float64 and int64."""
    if name == "_to_copy":
        source = call.operands[0]
        if result.dtype == torch.float64 or (result.dtype == torch.int64 and source.dtype != torch.int64):
            return (
                "{0}"
                if source.is_floating_point() and result.is_floating_point()
                else f"{'float' if result.is_floating_point() else 'int'}({{0}})"
            )
        return None
    is_logic = result.dtype == torch.bool
    if (
        name not in _POINTWISE
        or (name == "bitwise_not" and not is_logic)
        or (name in ("add", "mul") and is_logic)
    ):
        return None
    return (
        _POINTWISE[name][0]
        if name == "where" or result.dtype in (torch.float64, torch.int64, torch.bool)
        else None
    )


def reduced_axes(call: Call) -> tuple[int, ...]:
    """The axes that a reduction runs over."""
    ndim = call.operands[0].ndim
    return tuple(axis % ndim for axis in call.named.get("dim") or range(ndim))


def reduced(name: str, numbers: Sequence[str]) -> str:
    """A reduction of some numbers."""
    return " + ".join(numbers) if name == "sum" or len(numbers) == 1 else f"{name[1:]}({', '.join(numbers)})"


def array_expressions(
    name: str,
    call: Call,
    results: list[Tensor],
    operand: Callable[[Any], str],
    constant: Callable[[Any], str],
) -> list[str] | None:
    """An expression for each result, from `operand`, which spells an argument; None if there is no rule."""
    result, named = results[0], call.named
    kind = result.numpy().dtype
    if name == "where" and (quick := _where(call, result, operand, constant)) is not None:
        return [quick]
    if result.numel() > _MANY and (quick := _on_many(name, call, result, operand)) is not None:
        return [quick if name != "where" else f"({quick}).astype({constant(kind)}, copy=False)"]
    if name in _POINTWISE:
        template = _POINTWISE[name][-1]
        if result.ndim == 2 and len(result) > _MANY > result.shape[1]:
            operand = functools.partial(_along_envs, operand, constant, tuple(result.shape))
        spelled = [_typed(x, call.operands, constant) or operand(x) for x in call.operands]
        return [_in_dtype(template.format(*spelled), _dtype_of(template, call.operands), kind, constant)]
    if name in ("cat", "stack"):
        parts = [
            f"{operand(x)}{_index(named['dim'] % result.ndim, 'None') if name == 'stack' else ''}"
            for x in call.operands[0]
            if x.numel()
        ]
        return (
            [f"np.concatenate(({', '.join(parts)},), {named['dim']}, dtype={constant(kind)})"]
            if result.ndim > 1 or name == "cat"
            else None
        )
    first = call.operands[0]
    if not isinstance(first, Tensor):
        return None
    x, shape, dim = operand(first), tuple(result.shape), named.get("dim")
    if isinstance(dim, int):
        dim %= max(first.ndim, 1)
    match name:
        case _ if name in _RESHAPES or (
            name in REDUCTIONS and (first.numel(), first.dtype) == (result.numel(), result.dtype)
        ):
            return [f"{x}.reshape({shape})"]
        case "sum" if first.dtype == torch.bool and shape == (1,):
            return [f"array((np.count_nonzero({x}),), {constant(kind)})"]
        case _ if name in REDUCTIONS:
            if name == "sum" and first.ndim == 2 and len(first) > 1:  # its rounding depends on the layout
                x = f"np.asfortranarray({x})"
            settings = f"{reduced_axes(call)}, {constant(kind)}, None, {bool(named.get('keepdim'))}"
            return [f"np.{REDUCTIONS[name]}.reduce({x}, {settings})"]
        case "_to_copy":
            return [f"{x}.astype({constant(kind)})"]
        case "clone":
            return [f"{x}.copy({'C' if named['memory_format'] == torch.contiguous_format else 'K'!r})"]
        case "permute":
            return [f"{x}.transpose({tuple(named['dims'])})"]
        case "t":
            return [f"{x}.T"]
        case "transpose":
            return [f"{x}.swapaxes({named['dim0']}, {named['dim1']})"]
        case "slice":
            return [x + _index(dim, f"{named['start']}:{named['end']}:{named['step']}")]
        case "select":
            return [x + _index(dim, named["index"])]
        case "unbind":
            return [x + _index(dim, index) for index in range(len(results))]
        case "expand":
            return [f"np.broadcast_to({x}, {shape})"]
        case "index":
            return [f"{x}[{', '.join(':' if i is None else operand(i) for i in named['indices'])}]"]
        case "gather":
            grid = [*map(constant, np.indices(shape, sparse=True))]
            grid[named["dim"]] = operand(named["index"])
            return [f"{x}[{', '.join(grid)}]"]
        case "bucketize":
            side = "right" if named["right"] else "left"
            return (
                [f"{operand(named['boundaries'])}.searchsorted({x}, {side!r})"] if kind == np.int64 else None
            )
        case "constant_pad_nd" if (
            list(named["pad"][:-1]) == [0] * (2 * first.ndim - 1) and named["pad"][-1] > 0
        ):
            padding = np.full((named["pad"][-1], *shape[1:]), named["value"], kind)
            return [f"np.concatenate(({x}, {constant(padding)}))"]
        case "mm":
            return [f"{x} @ {operand(named['mat2'])}"]
    return None


def _typed(value: Any, operands: Sequence[Any], constant: Callable[[Any], str]) -> str | None:
    """A number as an array of the other operand's dtype, which NumPy would make of it on every call."""
    arrays = [x for x in operands if isinstance(x, Tensor)]
    if len(operands) != 2 or len(arrays) != 1 or not arrays[0].ndim:
        return None
    fits = (int, float) if arrays[0].is_floating_point() else (int,) if arrays[0].dtype.is_signed else ()
    return constant(np.array(value, arrays[0].numpy().dtype)) if type(value) in fits else None


def _where(
    call: Call, result: Tensor, operand: Callable[[Any], str], constant: Callable[[Any], str]
) -> str | None:
    """NumPy's `where` is slow, and two common uses can do without."""
    condition, chosen, other = map(operand, call.operands)
    if (chosen, other) == ("1.0", "0.0") and result.ndim:
        return f"{condition}.astype({constant(result.numpy().dtype)})"
    flags, number, rest = call.operands
    is_guard = not number.ndim and (rest.shape, rest.dtype) == (result.shape, result.dtype)
    if is_guard and result.ndim and number.dtype == rest.dtype and not flags.any():
        return f"np.where({condition}, {chosen}, {other}) if np.count_nonzero({condition}) else {other}"
    return None


def _on_many(name: str, call: Call, result: Tensor, operand: Callable[[Any], str]) -> str | None:
    """Quicker spellings for large arrays: NumPy vectorises no `where`, scalar `maximum` or float64 cosine."""
    if name == "cos" and result.dtype == torch.float64 and _HAS_VECTOR_TAN:
        return f"2 / (1 + np.tan(0.5 * {operand(call.operands[0])}) ** 2) - 1"
    if result.numel() <= 8 * _MANY:
        return None
    if name in ("clamp", "at_least", "at_most") and call.operands[0].is_floating_point():
        x, *bounds = map(operand, call.operands)
        low, high = {"at_least": (bounds[0], "inf"), "at_most": ("-inf", bounds[0])}.get(name, bounds)
        return f"{x}.clip({low}, {high})" if call.operands[0].ndim else None
    if name != "where":
        return None
    condition, chosen, other = map(operand, call.operands)
    if call.operands[1].ndim and result.dtype in (torch.int32, torch.int64):
        return f"({chosen} - {other}) * {condition} + {other}"
    if call.operands[1].ndim and call.operands[1].is_floating_point() and other == "0.0":
        bits = 8 * call.operands[1].element_size()
        return f"({chosen}.view(np.int{bits}) * {condition}).view(np.float{bits})"
    return None


def _along_envs(operand: Callable[[Any], str], constant: Callable[[Any], str], shape: Any, value: Any) -> str:
    """A constant row, repeated for each env, so that NumPy's inner loop runs over envs and not the row."""
    spelled = operand(value)
    if spelled.startswith("c") and value.ndim == 1 and value.is_floating_point():
        return constant(np.asfortranarray(np.broadcast_to(value.numpy(), shape)))
    return spelled


def _index(axis: Any, index: Any) -> str:
    return f"[{':, ' * axis}{index}, ...]"


def _in_dtype(expression: str, found: Any, wanted: Any, constant: Callable[[Any], str]) -> str:
    return expression if found == wanted else f"({expression}).astype({constant(wanted)})"


def _dtype_of(template: str, operands: Sequence[Any]) -> Any:
    """The dtype that NumPy gives this template, whose promotion rules are not torch's."""
    kinds: list[Any] = [
        x.numpy().dtype
        if isinstance(x, Tensor) and x.ndim
        else type(x.item() if isinstance(x, Tensor) else x)
        for x in operands
    ]
    return _promoted(template, *kinds)


@functools.cache
def _promoted(template: str, *kinds: Any) -> Any:
    examples = [kind(1) if isinstance(kind, type) else np.ones(1, kind) for kind in kinds]
    return np.asarray(
        eval(template.format(*(f"x[{i}]" for i in range(len(kinds)))), {**NAMES, "x": examples})
    ).dtype
