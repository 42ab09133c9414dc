"""The far side of a `ProcVecEnv`: a process that holds some sub-envs and answers requests for them."""

import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from sekai.core._spec import REGISTERED
from sekai.utils._planned import making_sub_env
from sekai.vector._looped import EnvFn
from sekai.vector._sub_env import SubEnv

IDLE = -1
STOP = b"stop"


class Failure(NamedTuple):
    """A worker's reply when it has no results."""

    culprit: int  # the sub-env at fault, or IDLE
    traceback: str
    error: bytes | None  # the exception, if it can be pickled
    refusal: bool  # the input was bad, and the worker is sound


def serve(pipe: Connection, indices: range, running: Any, env_fns: list[EnvFn] | None) -> None:
    """Answer requests until told to stop. `running.value` shows the parent which sub-env is at work.

    A fork has its `env_fns` already. Any other worker gets them with its first request.
    """
    _settle_in()
    with ExitStack() as closing, suppress(EOFError, OSError):
        server = _Server(indices, running, env_fns or [], closing)
        while (request := pipe.recv_bytes()) != STOP:
            pipe.send_bytes(server.answer(request))


@dataclass
class _Server:
    _indices: range
    _running: Any
    _inherited_fns: list[EnvFn]
    _closing: ExitStack
    _sub_envs: dict[int, SubEnv] = field(default_factory=dict)

    def answer(self, request: bytes) -> bytes:
        """A pickled list of one result per sub-env, or a pickled `Failure`."""
        try:
            method, arguments = pickle.loads(request)
            return _dump_reply(self._build(*arguments) if method == "build" else self._run(method, arguments))
        except BaseException as error:
            return _dump_reply(self._failure(error, refusal=False))
        finally:
            self._running.value = IDLE

    def _build(self, autoreset: bool, specs: dict[str, bytes], env_fns: bytes | None) -> list[Any]:
        for id, spec in specs.items():
            with suppress(Exception):  # such as a class from a module that this process cannot import
                REGISTERED[id] = pickle.loads(spec)
        own = pickle.loads(env_fns) if env_fns else self._inherited_fns
        for index, env_fn in zip(self._indices, own, strict=True):
            self._running.value = index
            with making_sub_env(index):
                self._sub_envs[index] = SubEnv(env_fn, autoreset=autoreset, copy=True)
            self._closing.callback(self._sub_envs[index].env.close)
        return []

    def _run(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any] | Failure:
        results = []
        for (index, sub_env), given in zip(self._sub_envs.items(), arguments, strict=True):
            self._running.value = index
            try:
                results.append(getattr(sub_env, method)(*given))
            except Exception as error:
                return self._failure(error, refusal=sub_env.refuses(method, given, error))
        self._running.value = IDLE
        return results

    def _failure(self, error: BaseException, *, refusal: bool) -> Failure:
        if isinstance(error, AttributeError):
            error.obj = None  # the whole env, which need not be picklable
        dumped = None
        with suppress(Exception):
            dumped = _dump_reply(error)
        return Failure(self._running.value, "".join(traceback.format_exception(error)), dumped, refusal)


def _dump_reply(reply: Any) -> bytes:
    """By name where possible, so that the parent gets instances of its own classes."""
    try:
        return pickle.dumps(reply)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(reply)


def _settle_in() -> None:
    # A fork inherits torch's thread pool without its threads, and would wait for them for ever.
    torch.set_num_threads(1)
    # Forks would otherwise all draw the same numbers from the global generators.
    np.random.seed()
    torch.default_generator.seed()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which stops its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent_id: int) -> None:
    """End this process when the parent is killed, even in the middle of a step."""
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive() and os.getppid() == parent_id:
        parent.join(0.5)
    os._exit(1)
