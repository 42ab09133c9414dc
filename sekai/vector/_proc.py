"""A batch of single envs in worker processes."""

import multiprocessing
import os
import pickle
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext
from typing import Any

import cloudpickle

from sekai.core._spec import REGISTERED
from sekai.errors import VecEnvWorkerError
from sekai.utils import _checks
from sekai.vector._looped import EnvFn, LoopedVecEnv, checked_env_fns
from sekai.vector._worker import IDLE, STOP, Failure, serve

_MAX_WORKERS = 1024
_POLL_SECONDS = 0.5


class ProcVecEnv(LoopedVecEnv):
    """The envs that `env_fns` make, stepped in parallel, with the results that `SyncVecEnv` gives.

    `num_workers` processes (by default, one per sub-env) share the sub-envs, and `context` is their
    `multiprocessing` start method. `close` kills a worker that has not ended after `close_timeout` seconds.

    Bad input raises what it does on a `SyncVecEnv`. Any other error in a worker, or its death, closes the
    batch and raises `VecEnvWorkerError`.
    """

    close_timeout: float
    num_workers: int

    def __init__(
        self,
        env_fns: Iterable[EnvFn],
        *,
        autoreset: bool = True,
        context: str | BaseContext | None = None,
        close_timeout: float = 5.0,
        num_workers: int | None = None,
    ) -> None:
        listed = checked_env_fns(env_fns)
        n = len(listed)
        super().__init__(n, autoreset)
        self.close_timeout = _checks.real("close_timeout", close_timeout, at_least=0, at_most=1e6)
        asked = n if num_workers is None else _checks.count("num_workers", num_workers)
        self.num_workers = _checks.count("num_workers", min(asked, n), at_most=_MAX_WORKERS)
        if not isinstance(context, BaseContext):
            if context is not None:
                _checks.choice("context", context, multiprocessing.get_all_start_methods())
            context = multiprocessing.get_context(context)

        self._workers: list[_Worker] = []
        self._finalizer = weakref.finalize(self, _stop, self._workers, self.close_timeout, os.getpid())
        try:
            self._start(context, listed)
            self._take_spaces()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        super().close()
        self._finalizer()

    def _start(self, context: BaseContext, env_fns: list[EnvFn]) -> None:
        n, k = self.num_envs, self.num_workers
        forks = context.get_start_method() == "fork"  # a fork has everything already, picklable or not
        specs, requests = {} if forks else _pickled_registry(), []
        for i in range(k):
            indices = range(i * n // k, (i + 1) * n // k)
            own = env_fns[indices.start : indices.stop]
            sent = None if forks else cloudpickle.dumps(own)
            requests.append(pickle.dumps(("build", (self.autoreset, specs, sent))))
            self._workers.append(_Worker(context, indices, own if forks else None))
        self._exchange("construction", requests)

    def _each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        # Pickled before any is sent, so that an argument that cannot be changes nothing.
        shares = [arguments[worker.indices.start : worker.indices.stop] for worker in self._workers]
        return self._exchange(method, [cloudpickle.dumps((method, share)) for share in shares])

    def _exchange(self, doing: str, requests: list[bytes]) -> list[Any]:
        try:
            for worker, request in zip(self._workers, requests, strict=True):
                worker.send(request, doing)
            replies = self._collect(doing)
        except BaseException as error:
            # Replies are outstanding, so the batch cannot go on.
            if not isinstance(error, Exception):
                _stop(self._workers, min(self.close_timeout, _POLL_SECONDS), os.getpid())
            self.close()
            raise
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
        return [result for reply in replies for result in reply]

    def _collect(self, doing: str) -> list[Any]:
        """Each worker's reply. They are read as they come, so that a slow worker hides no failure."""
        replies: dict[_Worker, Any] = {}
        while waiting := [worker for worker in self._workers if worker not in replies]:
            ready = wait([worker.pipe for worker in waiting], _POLL_SECONDS)
            for worker in waiting:
                if worker.pipe in ready:
                    replies[worker] = worker.receive(doing)
                elif not ready and not worker.process.is_alive():  # a child of its own holds the pipe open
                    raise worker.death(doing)
        return [replies[worker] for worker in self._workers]


class _Worker:
    """The parent's handle on one process."""

    def __init__(self, context: Any, indices: range, env_fns: list[EnvFn] | None) -> None:
        self.indices = indices
        self.pipe, far_end = context.Pipe()
        self._running = context.RawValue("i", IDLE)
        self._mid_request = False
        arguments = (far_end, indices, self._running, env_fns)
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        with far_end:
            self.process.start()

    def send(self, request: bytes, doing: str) -> None:
        self._mid_request = True
        try:
            self.pipe.send_bytes(request)
        except OSError:
            raise self.death(doing) from None
        self._mid_request = False

    def receive(self, doing: str) -> Any:
        """The sub-envs' results, or the exception with which one of them refused its input."""
        try:
            message = self.pipe.recv_bytes()
        except (EOFError, OSError):
            raise self.death(doing) from None
        try:
            reply = pickle.loads(message)
        except Exception as error:
            raise VecEnvWorkerError(f"The reply of {self._names(IDLE)} cannot be read: {error!r}") from error
        if not isinstance(reply, Failure):
            return reply
        cause = None
        with suppress(Exception):  # the traceback still tells of an exception that cannot be rebuilt
            cause = pickle.loads(reply.error or b"")
        names = self._names(reply.culprit)
        if reply.refusal and cause is not None:
            cause.add_note(f"Raised by {names}")
            return cause
        raise VecEnvWorkerError(f"Error in {names} during {doing}:\n\n{reply.traceback}") from cause

    def death(self, doing: str) -> VecEnvWorkerError:
        self.process.join(_POLL_SECONDS)
        code, index = self.process.exitcode, self._running.value
        how = f"was killed by signal {-code}" if code and code < 0 else f"exited with code {code}"
        where = f" of sub-env {index}" if index != IDLE and len(self.indices) > 1 else ""
        return VecEnvWorkerError(f"The worker of {self._names(IDLE)} {how}, found during {doing}{where}")

    def ask_to_stop(self) -> None:
        if not self._mid_request:  # the pipe may be full
            with suppress(OSError):
                self.pipe.send_bytes(STOP)
        self.pipe.close()

    def _names(self, index: int) -> str:
        indices = self.indices if index == IDLE else [index]
        return f"sub-env{'s' if len(indices) > 1 else ''} {', '.join(map(str, indices))}"


def _pickled_registry() -> dict[str, bytes]:
    """The registrations by id, less any that cannot be pickled: a worker may well not need those."""
    specs = {}
    for id, spec in REGISTERED.items():
        with suppress(Exception):
            specs[id] = cloudpickle.dumps(spec)
    return specs


def _stop(workers: list[_Worker], timeout: float, owner: int) -> None:
    """Let the workers close their envs for `timeout` seconds, and then kill what is left."""
    if os.getpid() != owner:  # a fork's copy of the batch
        return
    deadline = time.monotonic() + timeout
    try:
        for worker in workers:
            worker.ask_to_stop()
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
        workers.clear()
