"""From LLVM IR to machine code in this process, and running it on several threads."""

import concurrent.futures
import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from sekai._tensors.internals import Unavailable, first_line

_MOST_BUILDS = 1024  # that are kept for envs yet to be made


class MachineCode:
    """The functions of a module of IR, for this processor. Each returns an int, and releases the GIL."""

    def __init__(self, text: str, effort: int) -> None:
        try:
            llvm = _llvm()
            machine = target_machine(
                llvm.get_process_triple(), llvm.get_host_cpu_name(), _host_features(), effort
            )
            context = llvm.create_context()
            self._engine = llvm.create_mcjit_compiler(optimised(text, machine, context), machine)
            weakref.finalize(self, _free, self._engine, context).atexit = False
            self._engine.finalize_object()
        except (ImportError, OSError, RuntimeError) as error:
            raise Unavailable(f"LLVM cannot run here ({first_line(error)})") from error

    def __getitem__(self, name: str) -> Any:
        """Its arguments must be ctypes objects, and this object must outlive it."""
        return ctypes.CFUNCTYPE(ctypes.c_int32)(self._engine.get_function_address(name))


def _free(engine: Any, context: Any) -> None:
    """In this order, which Python would not keep to: an engine that outlives its context crashes."""
    engine.close()
    context.close()


# Kernels that differ only in what is passed to them, such as the length of a table, share their code.
machine_code = functools.lru_cache(_MOST_BUILDS)(MachineCode)


def target_machine(triple: str, cpu: str, features: str = "", effort: int = 2) -> Any:
    """LLVM's description of a processor. `effort` is its level of optimisation, which changes no result."""
    return _llvm().Target.from_triple(triple).create_target_machine(cpu, features, opt=effort, jit=True)


def optimised(text: str, machine: Any, context: Any = None) -> Any:
    """The module that `text` spells. It is in vectors already, so only the passes that tidy up are run."""
    llvm = _llvm()
    # A step is long chains of dependent instructions. Told that the processor runs them in order, LLVM
    # interleaves the chains, and a real processor then overlaps them better too: by a tenth on an EPYC.
    tuning = '"tune-cpu"="atom"' if machine.triple.startswith("x86") else ""
    module = llvm.parse_assembly(f"{text}\nattributes #0 = {{ nounwind {tuning} }}", context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def side_by_side(jobs: list[Callable[[], int]]) -> int:
    """Run each job on a thread of its own. Returns whether one failed."""
    others = []
    try:
        # Once the main thread has ended, the pool takes no more jobs, and this thread does them all.
        with contextlib.suppress(RuntimeError):
            for job in jobs[1:]:
                others.append(_workers(os.getpid()).submit(job))
        failed = jobs[0]()
        for job in jobs[1 + len(others) :]:
            failed |= job()
    finally:
        # Even after a Ctrl-C, or they would write into memory that the next call uses.
        while not all(other.done() for other in others):
            try:
                concurrent.futures.wait(others)
            except KeyboardInterrupt:
                concurrent.futures.wait(others)
                raise
    return failed | any(other.result() for other in others)


@functools.cache
def _workers(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """By process, since a forked one has none of its parent's threads. They are started as needed."""
    return concurrent.futures.ThreadPoolExecutor(1024, "sekai")


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.check_jit_execution()
    return llvm


def _host_features() -> str:
    try:
        return _llvm().get_host_cpu_features().flatten()
    except RuntimeError:  # on some systems LLVM goes by the processor's name alone
        return ""
