import gc
import multiprocessing

import pytest
import torch

from sekai._tensors.internals import fallbacks, warn_once

# Workers run side by side, and the batches here are too small to gain from threads.
torch.set_num_threads(1)

# Importing torchrl makes "spawn" the default, under which every worker takes seconds to import torch. A fork
# server imports it once, and its workers too get nothing but what is pickled for them.
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(["pytest", "sekai.envs.finance._allocation"])


def pytest_collection_finish():
    """The imports and the tests are a million objects, which every full collection would look through."""
    gc.freeze()
    gc.set_threshold(50_000)  # and building a kernel makes many thousands, nearly all of them short-lived


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_silent_fallback():
    """A test that expects a fallback checks `fallbacks` and clears it. Any other must take the fast way."""
    fallbacks.clear()
    warn_once.cache_clear()
    yield
    assert not fallbacks
