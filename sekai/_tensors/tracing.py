"""Whether torch is making a graph of the code that this thread runs."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_this_thread = threading.local()


def is_traced() -> bool:
    """Like `torch.compiler.is_compiling`, which however is true in every thread while one of them exports."""
    return torch.compiler.is_dynamo_compiling() or getattr(_this_thread, "exports", False)


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Meanwhile `is_traced` holds in this thread."""
    _this_thread.exports = True
    try:
        yield
    finally:
        _this_thread.exports = False
