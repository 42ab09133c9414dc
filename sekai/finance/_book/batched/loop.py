"""The event loop of N books, as the operator `torch.ops.sekai.run_books`.

How long it runs depends on the values, which no graph can hold, so torch sees it as one opaque step.
`in_torch` defines it, and runs on accelerators. On the CPU, `native` gives the same results far sooner.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sekai._tensors.internals import first_line, warn_once
from sekai._tensors.trees import leaves
from sekai.finance._book.accounts import Traded
from sekai.finance._book.batched import flow, traders
from sekai.finance._book.batched.matcher import best_price, on_side
from sekai.finance._book.batched.state import (
    Books,
    Limits,
    Running,
    Sent,
    Stretch,
    View,
    as_arguments,
    as_results,
    result_shapes,
)
from sekai.finance._book.rules import ASK, BID, Decision

_MOVES_A_READ = 4  # between two looks at whether every book is done


def run(
    books: Books, sent: Sent, inventory: Tensor, stretch: Stretch, limits: Limits
) -> tuple[Books, Traded, View]:
    """Run the flow through `stretch`, and carry out the actions that arrive before its end.

    `inventory` [N, A] is what the traders hold at its start, and the result says what they traded [N, A].
    A book that runs out of room raises a ValueError. Inside a compiled graph, the torch code is compiled too.
    """
    tensors, is_compiled = leaves((books, sent, inventory, stretch)), torch.compiler.is_dynamo_compiling()
    results = torch.ops.sekai.run_books(tensors, list(limits), is_compiled)
    books, traded, view = as_results(results)
    return books, Traded(*traded.unbind(2)), view


def in_torch(
    books: Books, sent: Sent, inventory: Tensor, stretch: Stretch, limits: Limits, move: Any = flow.move
) -> tuple[Running, View]:
    """All books move together, so a stretch takes as many moves as its busiest book needs."""
    traded = inventory.new_zeros(*inventory.shape, len(Traded._fields))
    running = Running(books, traded, torch.zeros_like(stretch.key, dtype=torch.bool))
    now, events_read = stretch.start, stretch.events_read

    def run_flow(running: Running, events_read: Tensor, duration: Tensor) -> tuple[Running, Tensor]:
        progress = flow.FlowProgress(duration, events_read, torch.zeros_like(events_read))
        while ((progress.time_left >= 0) & ~running.overflowed).any():
            for _ in range(_MOVES_A_READ):
                running, progress = move(running, progress, stretch)
        orders = running.books.orders
        touch = torch.stack([best_price(orders, on_side(orders, side)) for side in (BID, ASK)], 1)
        touch = torch.where(duration[:, None] >= 0, touch, running.books.touch)
        return running._replace(books=running.books._replace(touch=touch)), progress.events_read

    for trader, arrival, decision in zip(*(values.unbind(1) for values in sent), strict=True):
        arrives = arrival < stretch.end
        if not arrives.any():
            break
        is_later = arrives & (arrival > now)
        running, events_read = run_flow(running, events_read, torch.where(is_later, arrival - now, -1.0))
        now = torch.where(is_later, arrival, now)
        running = traders.act(running, trader, Decision(*decision.unbind(1)), arrives, inventory, limits)
    running, _ = run_flow(running, events_read, stretch.end - now)
    return running, traders.view(running.books.orders, inventory.shape[1], limits.levels)


@functools.cache
def native_loop() -> Callable[..., tuple[list[Tensor], bool]] | None:
    """`native.run`, or None after a warning. Numba takes a second to import, so only books do that."""
    try:
        from sekai.finance._book.batched import native

        native.run(_one_idle_book(), Limits(1, 1, 1))  # which compiles it, or loads it from the disk
    except Exception as error:  # a Numba that does not fit the system, or a damaged cache, fails in many ways
        reason = f"{type(error).__name__}: {first_line(error)}"
        warn_once(f"Numba cannot be used ({reason}), so order books take a slower way to the same results")
        return None
    return native.run


def _one_idle_book() -> list[Tensor]:
    """Arguments of the operator, for a stretch of no time."""
    zero = torch.zeros(1, dtype=torch.int64, device="cpu")
    time, table = zero.double(), zero.int()
    books = flow.seeded(zero, (table, table), mid=100, capacity=flow.SEEDED, max_trades=1)
    sent = Sent(zero[None], time[None], zero.new_zeros(1, 1, len(Decision._fields)))
    return leaves(
        (books, sent, zero[None], Stretch(time, time, zero, zero, time.new_ones(1, 3), table, table))
    )


@functools.cache
def _compiled_move() -> Any:
    return torch.compile(flow.move, fullgraph=True)


def _run_books(tensors: list[Tensor], limits: list[int], compiled: bool) -> list[Tensor]:
    if tensors[0].is_cpu and (native := native_loop()):
        results, overflowed = native(tensors, Limits(*limits))
    else:
        move = _compiled_move() if compiled else flow.move
        running, view = in_torch(*as_arguments(tensors), Limits(*limits), move)
        results = [
            result.clone(memory_format=torch.contiguous_format)
            for result in leaves((running.books, running.traded, view))
        ]
        overflowed = bool(running.overflowed.any())
    if overflowed:
        raise ValueError(f"a book ran out of room for orders; raise capacity above {tensors[0].shape[1]}")
    return results


def _shapes(tensors: list[Tensor], limits: list[int], compiled: bool) -> list[Tensor]:
    return [tensors[0].new_empty(shape) for shape in result_shapes(tensors, Limits(*limits))]


torch.library.define("sekai::run_books", "(Tensor[] tensors, int[] limits, bool compiled) -> Tensor[]")
torch.library.impl("sekai::run_books", "default", _run_books)
torch.library.register_fake("sekai::run_books", _shapes)
