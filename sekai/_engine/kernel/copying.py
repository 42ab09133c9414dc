"""Copying the envs of several arrays to their places in other arrays, in one call of machine code."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sekai._engine.kernel import native
from sekai._engine.kernel.ir import CACHE_LINE, Code, Index, Register
from sekai._engine.kernel.memory import Table, table_of


class Job(NamedTuple):
    """How an array in C order is copied. All numbers are bytes."""

    size: int  # of one env
    pitch: int  # from one env to the next in the target
    time_pitch: int = 0  # from one time to the next in the target
    # Whether stores go past the caches, for which `size` must be two cache lines or more. An ordinary store
    # first reads the line that it overwrites, which doubles the time of a copy into memory outside the cache.
    streams: bool = False


class Copier:
    """Copies entry i of each source to the env `places[i]` of its target. `places` [N] may change later.

    Whenever all N entries are copied, the places must be in order.
    """

    def __init__(self, jobs: Sequence[Job], places: np.ndarray) -> None:
        self._code, self._places = native.machine_code(_text(), 2), places
        self._copy, self._jobs = self._code["copy"], table_of([number for job in jobs for number in job])
        self._numbers = table_of([0, 0, len(jobs), len(places), places.ctypes.data])

    def __call__(self, sources: Table, targets: Table, count: int, time: int = 0) -> None:
        """Copy the first `count` entries, of which there must be one or more."""
        self._numbers[0], self._numbers[1] = count, time
        self._copy(sources, targets, self._jobs, self._numbers)


@functools.cache
def _text() -> str:
    code = Code()

    def read(table: str, first: Index, count: int) -> list[Register]:
        return [code.load(table, torch.int64, first + place) for place in range(count)]

    def pointer(address: Register) -> str:
        return code.emit(f"inttoptr {address} to ptr", torch.int64, 1).name

    def copy_bytes(target: Register, source: Register, size: Register) -> None:
        code.lines.append(
            f"call void @llvm.memcpy(ptr {pointer(target)}, ptr {pointer(source)}, {size}, i1 0)"
        )

    def stream_line(target: Register, source: Register, line: Index) -> None:
        offset = code.number(line * CACHE_LINE)
        words = code.load(pointer(source + offset), torch.int64, Index(None, tuple(range(CACHE_LINE // 8))))
        store = f"store {words}, ptr {pointer(target + offset)}, align {CACHE_LINE}, !nontemporal !{{i32 1}}"
        code.lines.append(store)

    def copy_piece(target: Register, source: Register, size: Register, streams: Register) -> None:
        head = -target & CACHE_LINE - 1
        lines = (size - head) / CACHE_LINE
        with code.only_if(streams):
            copy_bytes(target, source, head)
            code.repeat(0, lines, functools.partial(stream_line, target + head, source + head))
        done = streams.choose(head + lines * CACHE_LINE, 0)
        copy_bytes(target + done, source + done, size - done)

    def run_job(job: Index) -> None:
        size, pitch, time_pitch, streams = read("%jobs", job * len(Job._fields), len(Job._fields))
        source, target = code.load("%sources", torch.int64, job), code.load("%targets", torch.int64, job)
        is_one_piece = count.equals(envs) & size.equals(pitch)
        length = is_one_piece.choose(size * envs, size)

        def run_entry(entry: Index) -> None:
            offset = code.load(pointer(places), torch.int64, entry) * pitch + time * time_pitch
            copy_piece(target + offset, source + code.number(entry) * size, length, streams.differs(0))

        code.repeat(0, is_one_piece.choose(1, count), run_entry)
        with code.only_if(streams.differs(0)):
            code.lines.append("fence seq_cst")  # or another thread might not see such stores yet

    count, time, jobs, envs, places = read("%numbers", Index(), 5)
    code.repeat(0, jobs, run_job)
    return code.definition("copy", "ptr %sources, ptr %targets, ptr %jobs, ptr %numbers")
