"""Building exported functions, and a folder from which later processes load them without building."""

import contextlib
import functools
import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs
import torch

from sekai._tensors import internals
from sekai._tensors.export import Flat, Input, exported, graph_text

FOLDER_VARIABLE = "SEKAI_CACHE_DIR"
_loaded: dict[str, Flat] = {}  # by key


def built(function: Flat, inputs: list[Input], description: str | None, style: internals.Style) -> Flat:
    """`function` as machine code. Equal descriptions must mean equal graphs; without one, it is traced."""
    program = None if description else exported(function, inputs)
    key = _key_for(f"{description or graph_text(program)} {inputs} {torch.get_default_dtype()} {style}")

    def build(path: Path) -> None:
        internals.require_compiler(torch.device("cpu"))
        internals.say_once(f"sekai is compiling a market. Later runs load it from {folder()}")
        internals.build_package(program or exported(function, inputs), path, style)

    if key not in _loaded:
        _loaded[key] = _load(key, build)
    return _loaded[key]


def _load(key: str, build: Callable[[Path], None]) -> Flat:
    """A whole file may still not load, as after a change of the system's libraries. It is then built anew."""
    with cached(key, build) as path:
        try:
            return internals.load_package(path)
        except internals.Unavailable:
            if path.parent != folder():  # it has only just been built
                raise
            with contextlib.suppress(OSError):
                path.unlink()
    with cached(key, build) as path:
        return internals.load_package(path)


def folder() -> Path:
    """The user's cache folder for sekai, unless the environment names another."""
    return Path(os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("sekai")).expanduser()


def _key_for(description: str) -> str:
    """A name for what is built from `description` by this sekai and torch, for this processor."""
    return hashlib.sha256(f"{_toolchain()}\n{description}".encode()).hexdigest()[:32]


@functools.cache
def _toolchain() -> str:
    source = hashlib.sha256()  # it covers the version, and an edited checkout too
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    capabilities = internals.find("torch.cpu:get_capabilities")()
    features = sorted(name for name, present in capabilities.items() if present is True)
    processor = platform.machine(), torch.backends.cpu.get_cpu_capability(), features
    return f"{source.hexdigest()} {torch.__version__} {platform.system()} {processor}"


@contextlib.contextmanager
def cached(key: str, build: Callable[[Path], None]) -> Iterator[Path]:
    """The file for `key`. If no sound one is there, `build(path)` writes it.

    A file's name holds a digest of its key and content, so one that is damaged, or was built for another key,
    is noticed. It appears in one step, so processes that build at once never see half a file.
    """
    for path in folder().glob(f"{key}-*.pt2"):
        try:
            is_sound = path.name == _name(key, path)
            if not is_sound:
                path.unlink()
        except OSError:
            is_sound = False
        if is_sound:
            yield path
            return
    with tempfile.TemporaryDirectory() as scratch:
        fresh = Path(scratch) / "built.pt2"
        build(fresh)
        try:
            _store(fresh, _name(key, fresh))
        except OSError as error:
            problem = f"sekai cannot keep its builds in {folder()} ({error.strerror})"
            internals.warn_once(f"{problem}; set {FOLDER_VARIABLE} to another folder")
        yield fresh


def _name(key: str, path: Path) -> str:
    return f"{key}-{hashlib.sha256(key.encode() + path.read_bytes()).hexdigest()[:32]}.pt2"


def _store(path: Path, name: str) -> None:
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # what is in it will be run
    with tempfile.TemporaryDirectory(dir=folder()) as beside:
        os.replace(shutil.copy(path, beside), folder() / name)
