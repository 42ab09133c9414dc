"""Copying a step's tensors [N, ...] into one time of a batch [N, time, ...], in one call of machine code."""

import ctypes

import numpy as np

from sekai._engine.kernel import native
from sekai._engine.kernel.memory import Results, table_of

_LINE = 64  # bytes in a line of the cache
# From these sizes on, in bytes, stores go past the caches. An ordinary store first reads the line that it
# overwrites, which doubles the time of a copy into memory that is too large to stay in a cache anyway.
_STREAMED_PIECE, _STREAMED_BATCH = 256, 2**23

# A job copies `pieces` of `size` bytes, which lie one after another, to places `pitch` bytes apart.
# Where it `streams`, it streams each piece's whole lines, and copies the head and the tail as usual.
_TEXT = """
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
!0 = !{i32 1}
define i32 @copy(ptr %sources, ptr %jobs, i64 %count, i64 %time) #0 {
entry:
  br label %job
job:
  %index = phi i64 [0, %entry], [%next_index, %job_done]
  %source_at = getelementptr ptr, ptr %sources, i64 %index
  %first_source = load ptr, ptr %source_at
  %job_at = getelementptr [6 x i64], ptr %jobs, i64 %index
  %fields = load [6 x i64], ptr %job_at
  %base = extractvalue [6 x i64] %fields, 0
  %time_pitch = extractvalue [6 x i64] %fields, 1
  %pieces = extractvalue [6 x i64] %fields, 2
  %size = extractvalue [6 x i64] %fields, 3
  %pitch = extractvalue [6 x i64] %fields, 4
  %streams = extractvalue [6 x i64] %fields, 5
  %is_plain = icmp eq i64 %streams, 0
  %later = mul i64 %time, %time_pitch
  %first_address = add i64 %base, %later
  br label %piece
piece:
  %number = phi i64 [0, %job], [%next_number, %tail]
  %source = phi ptr [%first_source, %job], [%next_source, %tail]
  %address = phi i64 [%first_address, %job], [%next_address, %tail]
  %target = inttoptr i64 %address to ptr
  br i1 %is_plain, label %tail, label %head
head:
  %negated = sub i64 0, %address
  %head_size = and i64 %negated, 63
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %head_size, i1 false)
  br label %line
line:
  %offset = phi i64 [%head_size, %head], [%next_offset, %line]
  %line_source = getelementptr i8, ptr %source, i64 %offset
  %line_target = getelementptr i8, ptr %target, i64 %offset
  %bytes = load <8 x i64>, ptr %line_source, align 1
  store <8 x i64> %bytes, ptr %line_target, align 64, !nontemporal !0
  %next_offset = add i64 %offset, 64
  %left = sub i64 %size, %next_offset
  %more_lines = icmp uge i64 %left, 64
  br i1 %more_lines, label %line, label %tail
tail:
  %done = phi i64 [0, %piece], [%next_offset, %line]
  %tail_source = getelementptr i8, ptr %source, i64 %done
  %tail_target = getelementptr i8, ptr %target, i64 %done
  %tail_size = sub i64 %size, %done
  call void @llvm.memcpy.p0.p0.i64(ptr %tail_target, ptr %tail_source, i64 %tail_size, i1 false)
  %next_number = add i64 %number, 1
  %next_source = getelementptr i8, ptr %source, i64 %size
  %next_address = add i64 %address, %pitch
  %more_pieces = icmp ult i64 %next_number, %pieces
  br i1 %more_pieces, label %piece, label %pieces_done
pieces_done:
  br i1 %is_plain, label %job_done, label %ordered
ordered:
  fence seq_cst
  br label %job_done
job_done:
  %next_index = add i64 %index, 1
  %more_jobs = icmp ult i64 %next_index, %count
  br i1 %more_jobs, label %job, label %end
end:
  ret i32 0
}"""


class StepCopier:
    """For tensors in C order with `sizes` bytes for each of `envs`. A batch has arrays [envs, steps, size].

    Writing less than a line for each env would fetch every line many times. So such a tensor's steps are
    kept one after another, and are transposed at the end.
    """

    def __init__(self, envs: int, steps: int, sizes: list[int]) -> None:
        self._code = native.machine_code(_TEXT, 2)
        self._copy, self._envs, self._steps, self._sizes = self._code["copy"], envs, steps, sizes
        self._sources, self._count = table_of([0] * len(sizes)), ctypes.c_int64(len(sizes))
        # The spare envs keep the rows from being a power of two apart, and so in one set of the cache.
        narrow = {slot: size for slot, size in enumerate(sizes) if size < _LINE}
        self._staged = {slot: np.zeros((steps, envs + _LINE), f"V{size}") for slot, size in narrow.items()}

    def begin(self, batch: Results) -> None:
        """Have the next steps go to `batch`."""
        fields: list[int] = []
        for slot, (size, address) in enumerate(zip(self._sizes, batch.table, strict=True)):
            if (staged := self._staged.get(slot)) is not None:
                fields += staged.ctypes.data, staged.strides[0], 1, self._envs * size, 0, False
            else:
                streams = size >= _STREAMED_PIECE and batch.arrays[slot].nbytes >= _STREAMED_BATCH
                fields += address, size, self._envs, size, self._steps * size, streams
        self._batch, self._jobs = batch, table_of(fields)

    def write(self, time: int, addresses: list[int]) -> None:
        """Copy the tensors at `addresses`."""
        self._sources[:] = addresses
        self._copy(self._sources, self._jobs, self._count, ctypes.c_int64(time))

    def finish(self) -> list[np.ndarray]:
        """The arrays of the batch, once all its steps are written."""
        arrays = self._batch.arrays
        for slot, staged in self._staged.items():
            if staged.itemsize == 1 and not np.count_nonzero(staged.view(np.uint8)):  # as most flags are
                arrays[slot].fill(0)
            else:
                arrays[slot].view(staged.dtype)[..., 0] = staged[:, : self._envs].T
        return arrays
