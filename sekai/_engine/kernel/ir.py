"""Writing LLVM IR: registers that take Python's operators, memory accesses and loops."""

import contextlib
import ctypes
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch

CACHE_LINE = 64  # bytes
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# In a register a bool is 0 or -1, as vector units make them. LLVM would pack and unpack vectors of bits.
TYPES = {torch.float32: "float", torch.float64: "double", torch.bool: "i32"}
TYPES |= {dtype: f"i{8 * dtype.itemsize}" for dtype in _INTEGERS}


def type_of(dtype: torch.dtype | None, lanes: int) -> str:
    """LLVM's name for a scalar, or for a vector of `lanes`. A dtype of None is one bit."""
    scalar = "i1" if dtype is None else TYPES[dtype]
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


class Register:
    """A vector of `lanes` numbers. With one lane it is a scalar, which stands for that number in any lane."""

    def __init__(self, code: "Code", name: str, dtype: torch.dtype, lanes: int) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.is_float, self.type = dtype.is_floating_point, type_of(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def binary(self, instruction: str, other: object) -> "Register":
        """One of LLVM's instructions that take two operands of one type. `other` may be a number."""
        left, right = self.code.alike(self, other)
        result = self.code.emit(f"{instruction} {left}, {right.name}", self.dtype, left.lanes)
        if "cmp" not in instruction:
            return result
        bits, mask = type_of(None, left.lanes), type_of(torch.bool, left.lanes)
        flags = self.code.emit(f"sext {bits} {result.name} to {mask}", torch.bool, left.lanes)
        if left.lanes == 1:  # so that a loop branches on the comparison itself
            self.code.known[f"icmp slt {flags}, zeroinitializer"] = result
        return flags

    def _by_kind(self, floating: str, signed: str, unsigned: str, other: object) -> "Register":
        return self.binary(floating if self.is_float else signed if self.dtype.is_signed else unsigned, other)

    __add__ = partialmethod(_by_kind, "fadd", "add", "add")
    __sub__ = partialmethod(_by_kind, "fsub", "sub", "sub")
    __mul__ = partialmethod(_by_kind, "fmul", "mul", "mul")
    __truediv__ = partialmethod(_by_kind, "fdiv", "sdiv", "udiv")  # integers round towards zero
    __lt__ = partialmethod(_by_kind, "fcmp olt", "icmp slt", "icmp ult")
    __le__ = partialmethod(_by_kind, "fcmp ole", "icmp sle", "icmp ule")
    __gt__ = partialmethod(_by_kind, "fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = partialmethod(_by_kind, "fcmp oge", "icmp sge", "icmp uge")
    equals = partialmethod(_by_kind, "fcmp oeq", "icmp eq", "icmp eq")
    differs = partialmethod(_by_kind, "fcmp une", "icmp ne", "icmp ne")
    __and__ = partialmethod(binary, "and")
    __or__ = partialmethod(binary, "or")
    __xor__ = partialmethod(binary, "xor")

    def __neg__(self) -> "Register":
        return self.code.emit(f"fneg {self}", self.dtype, self.lanes) if self.is_float else self * -1

    def __invert__(self) -> "Register":
        return self ^ -1

    def __abs__(self) -> "Register":
        return self.call("fabs") if self.is_float else (self < 0).choose(-self, self)

    def choose(self, chosen: Any, other: object) -> "Register":
        """`chosen` in the lanes where this bool is set, and `other` in the rest. One may be a number."""
        chosen, other = self.code.alike(chosen, other, lanes=self.lanes)
        if (
            chosen.dtype == torch.float32
            and other.name == f"splat ({self.code.constant(0.0, torch.float32)})"
        ):
            # LLVM does not always see that a bool is a mask already.
            return (self & chosen.bits_as(torch.bool)).bits_as(torch.float32)
        condition = self.widened(chosen.lanes).bits()
        return self.code.emit(f"select {condition}, {chosen}, {other}", chosen.dtype, chosen.lanes)

    def call(self, intrinsic: str, *others: Any) -> "Register":
        """One of LLVM's built-in functions, whose operands and result all have one type."""
        operands = self.code.alike(self, *others)
        call = f"call {operands[0].type} @llvm.{intrinsic}({', '.join(map(str, operands))})"
        return self.code.emit(call, self.dtype, operands[0].lanes)

    def to(self, dtype: torch.dtype) -> "Register":
        """Converted as by `Tensor.to`."""
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.differs(0)
        if self.dtype == torch.bool:
            return self.choose(self.code.constant(1, dtype), 0)
        if TYPES[dtype] == TYPES[self.dtype]:
            return Register(self.code, self.name, dtype, self.lanes)
        is_wider = dtype.itemsize > self.dtype.itemsize
        if self.is_float and dtype.is_floating_point:
            return self._cast("fpext" if is_wider else "fptrunc", dtype)
        if self.is_float:  # what is out of range becomes some number, and not undefined behaviour
            whole = self._cast("fptosi", torch.int64 if dtype == torch.int64 else torch.int32)
            return self.code.emit(f"freeze {whole}", whole.dtype, whole.lanes).to(dtype)
        if not dtype.is_floating_point:
            return self._cast("trunc" if not is_wider else "sext" if self.dtype.is_signed else "zext", dtype)
        if self.dtype == torch.int64:  # AVX2 converts only 32 bits, so each half is written into a float
            high = (self.binary("lshr", 32) ^ 0x4530000080000000).bits_as(torch.float64)
            low = (self & 0xFFFFFFFF | 0x4330000000000000).bits_as(torch.float64)
            return (high - (2.0**84 + 2.0**63 + 2.0**52) + low).to(dtype)
        return self._cast("sitofp" if self.dtype.is_signed else "uitofp", dtype)

    def bits_as(self, dtype: torch.dtype) -> "Register":
        """The same bits, read as another dtype of the same size."""
        return self._cast("bitcast", dtype)

    def shuffled(self, order: Any) -> "Register":
        """The lanes whose numbers are in `order`."""
        code, lanes = self.code, len(order)
        if lanes == self.lanes == 1:
            return self
        if lanes == 1:
            return code.emit(f"extractelement {self}, i32 {order[0]}", self.dtype, 1)
        vector, type = str(self), f"<{self.lanes} x {TYPES[self.dtype]}>"
        if self.lanes == 1:
            vector = f"{type} {code.emit(f'insertelement {type} poison, {self}, i32 0', self.dtype, 1).name}"
        picks = code.constant(tuple(order), torch.int32)
        return code.emit(f"shufflevector {vector}, {type} poison, {picks}", self.dtype, lanes)

    def widened(self, lanes: int) -> "Register":
        """A scalar repeated in `lanes`, or the vector that it is already."""
        if self.lanes == lanes:
            return self
        if not self.name.startswith("%"):
            return Register(self.code, f"splat ({self})", self.dtype, lanes)
        return self.shuffled([0] * lanes)

    def bits(self) -> str:
        """This bool as LLVM's branches and selections take it."""
        name = self.code.emit(f"icmp slt {self}, zeroinitializer", torch.bool, self.lanes).name
        return f"{type_of(None, self.lanes)} {name}"

    def any(self) -> str:
        """The bit that says whether this bool is set in any lane."""
        if self.lanes == 1:
            return self.bits()
        return f"i1 {self.code.emit(f'call i1 @llvm.vector.reduce.or({self.bits()})', torch.bool, 1).name}"

    def _cast(self, instruction: str, dtype: torch.dtype) -> "Register":
        return self.code.emit(f"{instruction} {self} to {type_of(dtype, self.lanes)}", dtype, self.lanes)


@dataclass(frozen=True)
class Index:
    """A whole number for each lane: `base`, an int64 that is known at run time, plus known `offsets`.

    Kept apart, they tell when the lanes are neighbours in memory. One offset stands for all lanes.
    """

    base: Register | None = None
    offsets: tuple[int, ...] = (0,)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.base, tuple(offset + other for offset in self.offsets))
        base = self.base + other.base if self.base and other.base else self.base or other.base
        long, short = sorted((self.offsets, other.offsets), key=len, reverse=True)
        return Index(base, collapsed([offset + short[lane % len(short)] for lane, offset in enumerate(long)]))

    def __mul__(self, factor: int) -> "Index":
        base = self.base if self.base is None or factor == 1 else self.base * factor
        return Index(base, collapsed([offset * factor for offset in self.offsets]))


def collapsed(numbers: list[Any]) -> tuple[Any, ...]:
    """One number for each lane, or only one if they are all equal."""
    return tuple(numbers if len(set(numbers)) > 1 else numbers[:1])


class Code:
    """The body of one function. An expression that was computed before, and is in scope, is used again."""

    def __init__(self) -> None:
        self.prologue = ["entry:", "%failed = alloca i32", "store i32 0, ptr %failed"]
        self.lines: list[str] = []
        self.known: dict[Hashable, Register] = {}
        self._block = "entry"

    def definition(self, name: str, arguments: str) -> str:
        """The IR of the function so far. It returns whether a `require` has failed."""
        ending = ["%status = load i32, ptr %failed", "ret i32 %status", "}"]
        return "\n".join(
            [f"define i32 @{name}({arguments}) noinline #0 {{", *self.prologue, *self.lines, *ending]
        )

    def emit(self, expression: str, dtype: torch.dtype, lanes: int, key: Hashable = None) -> Register:
        """The register that holds `expression`. One that reads memory needs a `key` of its own."""
        if (register := self.known.get(key or expression)) is None:
            register = self.known[key or expression] = Register(self, f"%v{len(self.lines)}", dtype, lanes)
            self.lines.append(f"{register.name} = {expression}")
        return register

    def constant(self, value: Any, dtype: torch.dtype) -> Register:
        """A number, or a tuple of one for each lane."""
        if isinstance(value, tuple):
            lanes = [self.constant(number, dtype) for number in value]
            vector = Register(self, f"<{', '.join(map(str, lanes))}>", dtype, len(lanes))
            return vector if len(lanes) > 1 else lanes[0]
        if not dtype.is_floating_point:
            return Register(self, str(-bool(value) if dtype == torch.bool else int(value)), dtype, 1)
        rounded = ctypes.c_float(value).value if dtype == torch.float32 else value
        return Register(self, f"0x{struct.pack('>d', rounded).hex()}", dtype, 1)

    def alike(self, *values: Any, lanes: int = 1) -> list[Register]:
        """Registers and numbers as registers of one type, with at least `lanes`."""
        registers = [value for value in values if isinstance(value, Register)]
        dtype, lanes = registers[0].dtype, max(lanes, *[register.lanes for register in registers])
        return [(x if isinstance(x, Register) else self.constant(x, dtype)).widened(lanes) for x in values]

    def number(self, index: Index) -> Register:
        """`index` as an int64."""
        offsets = self.constant(index.offsets, torch.int64)
        if index.base is None:
            return offsets
        return index.base if index.offsets == (0,) else index.base + offsets

    def require(self, holds: Register) -> None:
        """Have the function report a failure unless this bool is set in every lane. It still runs on."""
        before = self.emit("load i32, ptr %failed", torch.int32, 1, object())
        after = self.emit(f"select {(~holds).any()}, i32 1, {before}", torch.int32, 1)
        self.lines.append(f"store {after}, ptr %failed")

    def load(self, pointer: str, dtype: torch.dtype, index: Index) -> Register:
        """The elements at `index`. It reads nothing before the first of them or after the last."""
        if dtype == torch.bool:
            return self.load(pointer, torch.uint8, index).to(torch.int32).to(dtype)
        if index.base and index.base.lanes > 1:
            addresses, lanes = self._addresses(pointer, dtype, index), index.base.lanes
            type, every = type_of(dtype, lanes), f"{type_of(None, lanes)} splat (i1 1)"
            call = f"call {type} @llvm.masked.gather({addresses}, {every}, {type} poison)"
            return self.emit(call, dtype, lanes, object())
        distinct = sorted(set(index.offsets))
        first, span = distinct[0], distinct[-1] - distinct[0] + 1
        if span <= 2 * len(distinct):
            address = self._addresses(pointer, dtype, Index(index.base, (first,)))
            loaded = self.emit(f"load {type_of(dtype, span)}, {address}, align 1", dtype, span, object())
            order = [offset - first for offset in index.offsets]
        else:
            loaded = Register(self, "poison", dtype, len(distinct))
            for lane, offset in enumerate(distinct):
                one = self.load(pointer, dtype, Index(index.base, (offset,)))
                loaded = self.emit(f"insertelement {loaded}, {one}, i32 {lane}", dtype, loaded.lanes)
            order = [distinct.index(offset) for offset in index.offsets]
        return loaded if order == list(range(loaded.lanes)) else loaded.shuffled(order)

    def store(self, pointer: str, index: Index, value: Register) -> None:
        """Write `value` at `index`, where no two lanes may be equal."""
        value = value.to(torch.int32).to(torch.uint8) if value.dtype == torch.bool else value
        first, lanes = index.offsets[0], len(index.offsets)
        if index.base and index.base.lanes > 1:
            addresses, value = self._addresses(pointer, value.dtype, index), value.widened(index.base.lanes)
            every = f"{type_of(None, value.lanes)} splat (i1 1)"
            self.lines.append(f"call void @llvm.masked.scatter({value}, {addresses}, {every})")
        elif index.offsets == tuple(range(first, first + lanes)):
            address = self._addresses(pointer, value.dtype, Index(index.base, (first,)))
            self.lines.append(f"store {value.widened(lanes)}, {address}, align 1")
        else:
            for lane, offset in enumerate(index.offsets):
                self.store(pointer, Index(index.base, (offset,)), value.shuffled([lane]))

    def prefetch(self, pointer: str, byte: Index) -> None:
        """Ask for the memory at that `byte` to be brought into the cache. Any address is safe."""
        address = self._addresses(pointer, torch.uint8, byte)
        self.lines.append(f"call void @llvm.prefetch({address}, i32 0, i32 3, i32 1)")

    def repeat(
        self, start: Any, stop: Any, body: Callable[..., Any], *carried: Register
    ) -> Sequence[Register]:
        """Run `carried = body(index, *carried)` from `start` up to `stop`.

        Unless both are Python numbers, the body runs at least once. Returns the last `carried`. If there are
        none, `body` need not return anything.
        """
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= 2:
            for number in range(start, stop):
                carried = body(Index(None, (number,)), *carried) or ()
            return carried
        place, before, outside = len(self.lines), self._block, dict(self.known)
        turn, self._block = Register(self, f"%turn{place}", torch.int64, 1), f"loop{place}"
        self.lines += [f"br label %loop{place}", f"loop{place}:", ""]
        inside = [Register(self, f"%carried{place}.{i}", x.dtype, x.lanes) for i, x in enumerate(carried)]
        after = [
            new.widened(x.lanes) for new, x in zip(body(Index(turn), *inside) or (), inside, strict=True)
        ]
        merged = [(turn, self.alike(turn, start)[1], turn + 1), *zip(inside, carried, after, strict=True)]
        self.lines[place + 2] = "\n".join(
            f"{x.name} = phi {x.type} [{first.name}, %{before}], [{later.name}, %{self._block}]"
            for x, first, later in merged
        )
        goes_on = (turn + 1 < stop).bits()
        self.lines += [f"br {goes_on}, label %loop{place}, label %after{place}", f"after{place}:"]
        self._block, self.known = f"after{place}", outside
        return after

    @contextlib.contextmanager
    def only_if(self, where: Register) -> Iterator[None]:
        """The code within runs only if this bool is set in some lane, which is taken to be rare."""
        needed, outside, place = where.any(), dict(self.known), len(self.lines)
        weights = '!prof !{!"branch_weights", i32 1, i32 1000}'
        self.lines += [f"br {needed}, label %rare{place}, label %after{place}, {weights}", f"rare{place}:"]
        self._block = f"rare{place}"
        yield
        self.lines += [f"br label %after{place}", f"after{place}:"]
        self._block, self.known = f"after{place}", outside

    def seldom(self, where: Register, slow: Callable[[], Register], usual: Register) -> Register:
        """`where.choose(slow(), usual)`, which runs `slow` only if some lane needs it."""
        before = self._block
        with self.only_if(where):
            mixed, rare = where.choose(slow(), usual), self._block
        merge = f"phi {usual.type} [{usual.name}, %{before}], [{mixed.name}, %{rare}]"
        return self.emit(merge, usual.dtype, usual.lanes)

    def _addresses(self, pointer: str, dtype: torch.dtype, index: Index) -> str:
        """A pointer with its type, or a vector of them."""
        if index.base and index.base.lanes > 1:
            steps, type = [self.number(index)], f"<{index.base.lanes} x ptr> align 1"
        else:
            steps, type = [*filter(None, [index.base]), self.constant(index.offsets, torch.int64)], "ptr"
            steps = steps[:-1] if index.offsets == (0,) else steps
        for step in steps:
            pointer = self.emit(f"getelementptr {TYPES[dtype]}, ptr {pointer}, {step}", torch.int64, 1).name
        return f"{type} {pointer}"
