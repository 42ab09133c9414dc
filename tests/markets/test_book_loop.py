"""The operator that runs the books: its Numba form against its definition in torch."""

import pickle
import subprocess
import sys

import pytest
import torch

import sekai
from sekai._tensors.trees import leaves
from sekai.finance import ZeroIntelligenceFlow as Flow
from sekai.finance._book import batched
from sekai.finance._book.batched import loop
from tests.conformance.graphs import record_graphs
from tests.conformance.helpers import assert_same, rollout
from tests.conformance.test_accelerator import as_on_accelerator

BOOK = "LimitOrderBook-v0"
SHORT = {"warmup": 1, "session_length": 4, "max_trades": 200}  # room for every fill of an episode
MARKETS = {
    "default": SHORT,
    "swept": SHORT | {"flow": Flow(2, 3, 2), "order_size": 40, "max_inventory": 90, "n_agents": 3},
    "at the lowest price": SHORT | {"flow": Flow(1, 6, 0), "mid_price": 2, "max_trades": 3},
    "late": SHORT
    | {"flow": Flow(4, 3), "order_size": 5, "max_inventory": 9, "n_agents": 3, "latency": 0.6}
    | {"decision_intervals": [1, 1, 1.5], "tie_break": "random"},
}


def states(parameters, n=12):
    env = sekai.make_tensor(BOOK, n, **parameters)
    env.reset(seed=0)
    return [(env.step(env.sample_action()), leaves(env._runner.state.market)) for _ in range(8)]


@pytest.fixture
def without_numba(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.delitem(sys.modules, f"{batched.__name__}.native", raising=False)
    monkeypatch.delattr(batched, "native", raising=False)
    loop.native_loop.cache_clear()
    yield
    loop.native_loop.cache_clear()


@pytest.mark.parametrize("name", MARKETS)
def test_numba_equals_torch_fill_for_fill(name, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "in_torch", None)  # so that it cannot be what ran
        native = states(MARKETS[name])
    monkeypatch.setattr(loop, "native_loop", lambda: None)
    assert_same(native, states(MARKETS[name]))
    assert any(td["info", "fills"].any() for td, _ in native)


def test_threads_change_nothing():
    alone = states(MARKETS["late"], 1100)
    torch.set_num_threads(2)
    try:
        assert_same(states(MARKETS["late"], 1100), alone)
    finally:
        torch.set_num_threads(1)


def test_without_numba_it_warns_once_and_a_full_book_still_raises(without_numba):
    flow = Flow(cancel_rate=0, market_rate=0)
    with pytest.warns(RuntimeWarning, match="Numba cannot be used") as caught:
        env, _ = (sekai.make_tensor(BOOK, 2, capacity=64, flow=flow, warmup=0) for _ in range(2))
        env.reset(seed=0)
    assert len(caught) == 1
    with pytest.raises(ValueError, match="capacity above 64"):
        env.step(env.sample_action())


def test_a_loop_that_cannot_be_compiled_or_loaded_is_a_warning(monkeypatch):
    loop.native_loop()
    monkeypatch.setattr(batched.native, "_run_rows", lambda *_: pickle.loads(b"cut off"))
    with pytest.warns(RuntimeWarning, match="UnpicklingError"):
        assert loop.native_loop.__wrapped__() is None


def test_the_operator_passes_the_checks_of_torch(monkeypatch):
    calls, real = [], loop.native_loop()
    monkeypatch.setattr(loop, "native_loop", lambda: lambda *given: calls.append(given) or real(*given))
    states(MARKETS["late"], 3)
    tensors, limits = calls[-1]
    results = torch.library.opcheck(
        torch.ops.sekai.run_books.default,
        (tensors, list(limits), False),
        test_utils=("test_schema", "test_faketensor"),
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_on_an_accelerator_compile_builds_the_step_and_the_move(monkeypatch):
    env, plain = (sekai.make_tensor(BOOK, 4, compile=flag, **MARKETS["late"]) for flag in (True, False))
    plain.reset(seed=0)
    actions = [plain.sample_action() for _ in range(5)]
    expected, graphs = rollout(plain, actions), record_graphs(monkeypatch)
    monkeypatch.setattr(loop, "native_loop", lambda: None)
    loop._compiled_move.cache_clear()
    assert_same(rollout(as_on_accelerator(env), actions), expected, 1e-6)
    assert len(graphs) == 1 and loop._compiled_move.cache_info().hits


@pytest.mark.slow
def test_a_full_book_raises_from_built_code_too():
    flow = Flow(cancel_rate=0, market_rate=0)
    env = sekai.make_tensor(BOOK, 2, capacity=128, flow=flow, warmup=0, compile=True)
    env.reset(seed=0)
    before = env.step(env.sample_action())
    with pytest.raises(ValueError, match="capacity above 128"):
        for _ in range(9):
            before = env.step(env.sample_action())
    assert_same(env.observe()["observation"], before["observation"])


@pytest.mark.slow
def test_numba_is_imported_for_a_batch_of_books_alone_and_compiles_once():
    script = """
import sys, sekai
sekai.make("LimitOrderBook-v0").reset()
sekai.make_tensor("Trading-v0", 2).reset()
assert "numba" not in sys.modules
sekai.make_tensor("LimitOrderBook-v0", 1).reset()
sekai.make_tensor("LimitOrderBook-v0", 5, n_agents=2).reset()
kernel = sys.modules["sekai.finance._book.batched.native"]._run_rows
assert len(kernel.signatures) == 1
print(sum(kernel.stats.cache_hits.values()))
"""
    runs = [subprocess.run([sys.executable, "-c", script], capture_output=True, text=True) for _ in range(2)]
    assert runs[1].stdout == "1\n", runs[1].stderr
