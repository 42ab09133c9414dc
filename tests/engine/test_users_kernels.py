"""What becomes of a user's pure part in a kernel, and of one that only says that it is pure."""

import concurrent.futures
import enum
import math
import sys
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

import sekai
from sekai import tensor
from sekai._engine.kernel import native, operators, plans
from sekai._tensors.internals import fallbacks
from sekai.dynamics import Dynamics, Outcome
from sekai.single import DynamicsEnv
from tests.conformance.graphs import record_builds
from tests.conformance.helpers import arrays, assert_same, calls_of_the_market, eventful_run, rollout


def dealer(num_envs=6, **kwargs):
    return sekai.make_tensor("MarketMaking-v0", num_envs, n_steps=4, **kwargs)


def rewarded(function, *args, **kwargs):
    own = type("Own", (tensor.RewardWrapper,), {"pure": True, "reward": lambda _, reward: function(reward)})
    return own(dealer(*args, **kwargs))


def assert_falls_back(make, cause):
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert_same(rollout(make()), rollout(make(compile=False)), 1e-5)
    assert len(caught) == 1 and fallbacks
    fallbacks.clear()


@pytest.mark.parametrize("num_envs", [1, 6])
@pytest.mark.parametrize(
    "function",
    [
        lambda r: r.sort().values.cumsum(0),
        lambda r: r - r.mean(),
        lambda r: r * torch.tensor([0.5], dtype=torch.bfloat16),
        lambda r: r + torch.arange(len(r)) / len(r),
        lambda r: torch.atan(r) + torch.nn.functional.softplus(r),
        lambda r: torch.nn.functional.one_hot((r > 0).long(), 2)[:, 0] + r,
        lambda r: torch.isclose(r, r.round(), atol=0.2) + torch.stack([r, 2 * r], 1).quantile(0.3, 1),
        lambda r: torch.linalg.solve(torch.eye(2) + r.square()[:, None, None], torch.ones(len(r), 2, 1))[
            :, 0, 0
        ],
    ],
    ids=["sort", "mean", "bfloat16", "count", "no rule", "one hot", "in place inside", "solve"],
)
def test_any_pure_function_joins_the_kernel(function, num_envs):
    env = rewarded(function, num_envs)
    assert_same(rollout(env), rollout(rewarded(function, num_envs, compile=False)), 1e-5)
    assert not calls_of_the_market(env)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda r: r.clone().add_(r), "writes to a tensor"),
        (lambda r: r * float(r[0] > -9), "reads a tensor's value"),
        (lambda r: r + r.tolist()[0], "reads a tensor's value"),
        (lambda r: r + float(r.numpy()[0]), "reads a tensor's value"),
        (lambda r: r + r[r > 0].sum(), "reads a tensor's value"),
        (lambda r: r + r.unique().sum(), "reads a tensor's value"),
        (lambda r: r + 1e-3 if len(r) > 4 else r, "number of envs"),
        (lambda r: r * len(r) ** 0.5, "number of envs"),
        (lambda r: r * torch.tensor([1.0] * len(r)), "number of envs"),
        (lambda r: r * torch.ones(6), "cannot be traced"),
    ],
    ids=["in place", "float", "tolist", "numpy", "mask", "unique", "branch", "root", "list", "fixed size"],
)
def test_a_part_that_cannot_be_traced_runs_in_torch_with_one_warning(function, cause):
    assert_falls_back(lambda **kwargs: rewarded(function, **kwargs), cause)


def test_a_users_own_error_is_raised_as_it_is():
    env = rewarded(lambda reward: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rollout(env)


def test_a_users_part_is_known_by_its_graph_and_not_by_its_source(monkeypatch):
    builds, scale = record_builds(monkeypatch), {}
    for number, table, built in [(2, 1.0, 2), (2, 1.0, 2), (3, 1.0, 3), (3, 5.0, 4)]:
        scale.update(number=number, table=torch.tensor(table))
        envs = [rewarded(lambda r: r * scale["number"] * scale["table"], compile=c) for c in (None, False)]
        assert_same(*map(rollout, envs), 1e-5)
        assert len(builds) == built


def test_a_kernel_that_gives_wrong_numbers_is_not_used(monkeypatch):
    monkeypatch.setitem(operators.RULES, "neg", operators.RULES["abs"])
    monkeypatch.setattr(plans, "_plans", {})
    assert_falls_back(dealer, "other numbers")


@pytest.mark.parametrize("cause", ["missing", "forbidden"])
def test_without_llvm_it_warns_once_and_runs_in_torch(cause, monkeypatch):
    def forbid():
        raise OSError("cannot allocate executable memory")

    if cause == "missing":
        monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    else:
        monkeypatch.setattr("llvmlite.binding.check_jit_execution", forbid)
    monkeypatch.setattr(native, "_llvm", native._llvm.__wrapped__)
    monkeypatch.setattr(native, "machine_code", native.MachineCode)
    with pytest.warns(RuntimeWarning, match="LLVM cannot run") as caught:
        assert_same(eventful_run(dealer()), eventful_run(dealer(compile=False)))
        assert_same(*(rollout(sekai.make("Trading-v0", compile=compile)) for compile in (None, False)))
    assert len(caught) == 1
    fallbacks.clear()


class Place(NamedTuple):
    elapsed: torch.Tensor
    row: torch.Tensor


@dataclass(frozen=True, eq=False)
class Walker(Dynamics):
    """Moves along a table by its action, and checks no index."""

    scale: float = 4.0
    key: object = "paid"
    pure = True
    varying = ("scale",)

    def __post_init__(self):
        self.assign(observation_space=sekai.Box(0, 99, (1,)), action_space=sekai.Discrete(4))
        self.assign(table=torch.arange(5.0, dtype=torch.float64))

    def start(self, noise, opening):
        zero = noise.normals.new_zeros(len(noise.normals)).long()
        return Place(zero, zero)

    def step(self, state, action, noise):
        row = state.row + action
        return Place(state.elapsed + 1, row), Outcome(
            self.table[row] * math.sqrt(self.scale), row < 0, row < 0
        )

    def observe(self, state):
        return self.table[state.row, None]

    def info(self, state, details):
        return {self.key: state.row}


@pytest.mark.parametrize("num_envs", [1, 20])
def test_a_bad_index_raises_as_in_torch_and_leaves_the_old_state(num_envs):
    env, threes = tensor.DynamicsTensorEnv(Walker(), num_envs), torch.full((num_envs,), 3)
    rollout(env, [threes])
    before = arrays(env.state_dict()["tensors"])
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        env.step(threes)
    assert_same(env.state_dict()["tensors"], before)
    assert env.step(threes - 2)["reward"].tolist() == [8] * num_envs


def test_a_formula_that_takes_only_numbers_still_runs_as_a_kernel():
    env = DynamicsEnv(Walker(scale=9.0))
    assert rollout(env, [2])[1].reward == 6 and not calls_of_the_market(env)


@pytest.mark.parametrize("key", [enum.StrEnum("Name", ["rate"]).rate, "a, _ = v1", "it's\n"], ids=repr)
def test_any_key_passes_through_a_kernel(key):
    assert [result.info[key] for result in rollout(DynamicsEnv(Walker(key=key)), [1, 2])] == [0, 1, 3]


def test_a_state_that_changes_its_dtype_runs_in_torch_with_a_warning():
    class Widening(Walker):
        pure = True

        def start(self, noise, opening):
            elapsed, row = super().start(noise, opening)
            return Place(elapsed, row.int())

    def make(**kwargs):
        return tensor.DynamicsTensorEnv(Widening(), 2, **kwargs)

    with pytest.warns(RuntimeWarning, match="dtype or shape of its state, at .*row"):
        assert rollout(make(), [torch.ones(2, dtype=torch.int64)] * 2)[-1]["reward"].tolist() == [4, 4]
    fallbacks.clear()


def test_a_simulation_whose_loop_has_no_rule_starts_in_torch_and_steps_in_a_kernel():
    model = sekai.finance.ListingProcess(sekai.finance.GBM(n_assets=8), min_listed=6)  # which sorts
    env, plain = (
        sekai.make_tensor("Market-v0", 6, model=model, lookback=3, compile=c) for c in (None, False)
    )
    assert_same(eventful_run(env), eventful_run(plain), 1e-5)
    assert not calls_of_the_market(env) and env._runner.backend._start.built is None


def test_the_code_of_a_start_does_not_grow_with_the_lookback_or_the_assets(monkeypatch):
    builds = record_builds(monkeypatch)
    for size in (32, 320):
        sekai.make_tensor("Market-v0", 1, model=sekai.finance.default_market(size), lookback=size).reset()
    small, large = (text.count("\n") for text in builds)
    assert large < 1.25 * small


class FixedFee(sekai.finance.TensorReward):
    pure, varying = True, ("fee", "digits")

    def __init__(self):
        self.fee, self.digits = 0.01, 3

    def step(self, memory, outcome):
        return memory, outcome.log_return - (outcome.turnover > 0) * self.fee + 10**-self.digits


def test_a_users_varying_numbers_stay_numbers():
    envs = [sekai.make_tensor("Trading-v0", 4, reward=FixedFee(), compile=how) for how in (None, False)]
    for env in envs:
        env.reset(seed=0)
    fast, plain = (env.step([0, 1, 2, 2])["reward"] for env in envs)
    torch.testing.assert_close(fast, plain)


def test_threads_are_not_needed_once_the_pool_has_shut_down(monkeypatch):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    pool.shutdown()
    monkeypatch.setattr(native, "_workers", lambda process: pool)
    done = []
    assert native.side_by_side([lambda job=job: done.append(job) or int(job == 2) for job in range(3)])
    assert done == [0, 1, 2]
