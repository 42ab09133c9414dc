"""What every model promises: shapes, devices, tracing, host-only parts and clear errors."""

import numpy as np
import pytest
import torch

from sekai._tensors.random import generator_noise
from sekai._tensors.trees import named_leaves, tree_map
from sekai.finance import (
    GARCH,
    GBM,
    BlockBootstrap,
    CointegratedPair,
    Heston,
    ListingProcess,
    MarketModel,
    MeanReverting,
    MertonJumpDiffusion,
    Randomized,
    RegimeSwitching,
    Simulation,
    default_market,
)
from sekai.finance._prices.models._base import stays_on_device
from sekai.utils._fingerprint import fingerprint

EVEN = [[0.5, 0.5], [0.5, 0.5]]
HISTORY = np.linspace(-0.02, 0.02, 22).reshape(11, 2)
MIXED = [Heston(n_assets=2), MertonJumpDiffusion(n_assets=2), BlockBootstrap(HISTORY)]
ON_DEVICE = {
    "heston": Heston(corr=0.3, n_assets=3),
    "garch": GARCH(),
    "merton": MertonJumpDiffusion(jump_intensity=[1.0, 50.0]),
    "busy merton": MertonJumpDiffusion(0.0, 0.1, 1e5, 0.0, 1e-3, n_assets=2),
    "reverting": MeanReverting(mean=[90.0, 110.0]),
    "pair": CointegratedPair(),
    "bootstrap": BlockBootstrap(HISTORY[:, 0], block_size=2),
    "regimes": RegimeSwitching(MIXED, np.full((3, 3), 1 / 3)),
    "listings": ListingProcess(ListingProcess(GARCH(n_assets=6), min_listed=5), min_listed=2),
    "default": default_market(),
}


class Ramp(MarketModel):
    """Prices that grow by 10% a step from a random level; the first asset is absent on the rows `gaps`."""

    n_assets, dt = 3, 1 / 252

    def __init__(self, gaps=()):
        self.gaps = list(gaps)

    def state_spec(self):
        return {"level": ()}

    def simulate(self, rng, n_steps, *, n_paths=None):
        level = rng.uniform(1, 2) * 1.1 ** np.arange(n_steps + 1)
        prices = np.outer(level, [1.0, 2.0, 3.0])
        prices[self.gaps, 0] = np.nan
        return Simulation(prices, state={"level": level})


ON_HOST = {
    "randomized": Randomized(lambda rng: Heston(theta=rng.uniform(0.01, 0.1), n_assets=2)),
    "random listings": Randomized(lambda rng: default_market(3)),
    "host listings": ListingProcess(Ramp()),
    "host regimes": ListingProcess(RegimeSwitching([Ramp(), GARCH(n_assets=3)], EVEN)),
}
MODELS = ON_DEVICE | ON_HOST


def rng(seed=0):
    return np.random.default_rng(seed)


def noises(model, device):
    drawn = generator_noise(rng(), model.start_draws, 5), generator_noise(rng(1), model.step_draws, 5, 4)
    return tree_map(lambda leaf: leaf.to(device, torch.float32), drawn)


def layout(tree):
    return [(name, leaf.shape, leaf.dtype, leaf.device) for name, leaf in named_leaves(tree)]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("n_steps", "n_paths"), [(0, None), (4, None), (0, 2), (4, 1), (4, 3)])
def test_simulations_have_their_declared_shapes_and_repeat(name, n_steps, n_paths):
    model = MODELS[name]
    paths = model.simulate(rng(), n_steps, n_paths=n_paths)
    rows = (n_steps + 1,) if n_paths is None else (n_paths, n_steps + 1)
    assert paths.prices.shape == (*rows, model.n_assets)
    assert paths.prices.dtype == np.float64
    np.testing.assert_array_equal(paths.prices > 0, True if paths.mask is None else paths.mask)
    assert {key: array.shape for key, array in paths.state.items()} == {
        key: rows + shape for key, shape in model.state_spec().items()
    }
    np.testing.assert_equal(model.simulate(rng(), n_steps, n_paths=n_paths), paths)
    assert stays_on_device(model) == (name in ON_DEVICE)


@pytest.mark.parametrize("name", ON_DEVICE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_models_run_on_another_device_and_keep_their_memorys_layout(name, dtype):
    model = ON_DEVICE[name].to(torch.device("meta"), dtype)
    first, later = tree_map(lambda leaf: leaf.to(dtype), noises(model, "meta"))
    memory = model.start(first)
    after, rows = model._run(memory, later)
    assert layout(after) == layout(memory)
    assert all(leaf.is_meta and leaf.dtype in (dtype, torch.int64) for _, leaf in named_leaves(rows))


@pytest.mark.parametrize("name", ON_DEVICE)
@pytest.mark.slow
def test_models_trace_into_one_graph(name):
    model = ON_DEVICE[name].to(torch.device("cpu"), torch.float32)

    def rows(first, later):
        return model._run(model.start(first), later)[1]

    torch.compiler.reset()
    traced = torch.compile(rows, backend="eager", fullgraph=True)(*noises(model, "cpu"))
    torch.testing.assert_close(traced, rows(*noises(model, "cpu")))


def test_listings_keep_a_host_models_prices_state_and_gaps():
    model = ListingProcess(Ramp(gaps=[0, 3, 4]), initial_listed=0.5, delisting_rate=200.0, min_listed=2)
    paths = model.simulate(rng(), 8, n_paths=50)
    expected = paths.state["level"][..., None] * [1.0, 2.0, 3.0]
    np.testing.assert_allclose(paths.prices[paths.mask], expected[paths.mask])
    assert len(set(paths.state["level"][:, 0])) == 50
    assert paths.mask.sum(2).min() == 2
    assert not paths.mask[:, [0, 3, 4], 0].any()
    assert paths.mask[:, 5:, 0].any()


def test_regimes_splice_a_host_models_returns():
    paths = RegimeSwitching([GBM(0.0, 0.0, n_assets=3), Ramp()], EVEN).simulate(rng(), 10, n_paths=20)
    ramping = paths.state["regime"][:, :-1]
    assert 0 < ramping.mean() < 1
    np.testing.assert_allclose(paths.prices[:, 1:, 2], 100 * 1.1 ** ramping.cumsum(1))


@pytest.mark.parametrize(("base", "arguments"), [(GBM, ()), (ListingProcess, (GBM(),))])
def test_an_overridden_simulate_is_honoured(base, arguments):
    class Doubled(base):
        def simulate(self, rng, n_steps, *, n_paths=None):
            return Simulation(2 * super().simulate(rng, n_steps, n_paths=n_paths).prices)

    outer = ListingProcess(Doubled(*arguments))
    assert not stays_on_device(outer.model)
    assert not stays_on_device(outer)
    assert outer.simulate(rng(), 2).prices[0, 0] == 200


def test_randomized_draws_a_model_for_each_path():
    paths = Randomized(lambda rng: GBM(rng.uniform(0, 1), 0.0, dt=1.0)).simulate(rng(), 2, n_paths=30)
    drifts = np.diff(np.log(paths.prices[..., 0]))
    np.testing.assert_allclose(drifts[:, 0], drifts[:, 1])
    assert len(set(drifts[:, 0])) == 30
    assert paths.mask is None


@pytest.mark.parametrize(
    ("later", "what"), [(GBM(n_assets=2), "n_assets"), (GBM(dt=1), "dt"), (GARCH(), "state")]
)
def test_a_factory_may_not_change_what_an_env_is_sized_by(later, what):
    models = iter([GBM(), later])
    with pytest.raises(ValueError, match=f"same {what}"):
        Randomized(lambda rng: next(models)).simulate(rng(), 1)


def test_fingerprints_tell_nested_parameters_apart():
    assert fingerprint(default_market()) == fingerprint(default_market())
    prints = {fingerprint(ListingProcess(RegimeSwitching([GBM(), Heston(xi=xi)], EVEN))) for xi in (0.1, 0.2)}
    assert len(prints) == 2


def test_the_default_market_may_have_one_asset():
    assert default_market(1).simulate(rng(), 5, n_paths=50).mask.all()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Heston(kappa=-1), "kappa"),
        (lambda: Heston(rho=1.1), "rho"),
        (lambda: Heston(v0=np.nan), "v0"),
        (lambda: Heston(mu=[0, 0], xi=[1, 1, 1]), "number of assets"),
        (lambda: GARCH(alpha=0.1, beta=0.9), "alpha . beta"),
        (lambda: GARCH(omega=0), "omega"),
        (lambda: MertonJumpDiffusion(jump_intensity=-1), "jump_intensity"),
        (lambda: MertonJumpDiffusion(jump_intensity=1e12), "jump_intensity"),
        (lambda: MertonJumpDiffusion(jump_intensity=np.full(5000, 1e8)), "jump_intensity"),
        (lambda: MertonJumpDiffusion(jump_std="0.1"), "jump_std"),
        (lambda: MeanReverting(mean=0), "mean"),
        (lambda: MeanReverting(corr=-0.9, n_assets=3), "semi-definite"),
        (lambda: CointegratedPair(s0=(1, 2, 3)), "s0"),
        (lambda: CointegratedPair(dt=0), "dt"),
        (lambda: RegimeSwitching([], []), "non-empty"),
        (lambda: RegimeSwitching(GBM(), [[1]]), "sequence"),
        (lambda: RegimeSwitching([GBM(), "calm"], EVEN), "MarketModel"),
        (lambda: RegimeSwitching([GBM(), GBM(n_assets=2)], EVEN), "n_assets"),
        (lambda: RegimeSwitching([GBM(), GBM(dt=1)], EVEN), "dt"),
        (lambda: RegimeSwitching([GBM()], EVEN), "shape"),
        (lambda: RegimeSwitching([GBM()] * 2, [[0.5, 0.4], [0, 1]]), "sum to 1"),
        (lambda: RegimeSwitching([GBM()] * 2, [[1.5, -0.5], [0, 1]]), "transition"),
        (lambda: RegimeSwitching([GBM()] * 2, EVEN, initial=2), "initial"),
        (lambda: RegimeSwitching([GBM()] * 2, EVEN, initial=[0.2, 0.2]), "initial"),
        (lambda: RegimeSwitching([default_market()], [[1]]), "ListingProcess"),
        (lambda: RegimeSwitching([Ramp(gaps=[1])], [[1]]).simulate(rng(), 2), "ListingProcess"),
        (lambda: ListingProcess(GBM), "MarketModel"),
        (lambda: ListingProcess(GBM(), initial_listed=2), "initial_listed"),
        (lambda: ListingProcess(GBM(), listing_rate=[1, 2]), "number of assets"),
        (lambda: ListingProcess(GBM(), delisting_rate=np.inf), "delisting_rate"),
        (lambda: ListingProcess(GBM(), min_listed=2), "min_listed"),
        (lambda: BlockBootstrap([0.1, np.nan]), "finite"),
        (lambda: BlockBootstrap(0.1), "shape"),
        (lambda: BlockBootstrap(HISTORY, block_size=2.5), "block_size"),
        (lambda: BlockBootstrap(HISTORY, s0=[1, 2, 3]), "number of assets"),
        (lambda: Randomized(GBM()), "factory"),
        (lambda: Randomized(lambda rng: None), "MarketModel"),
        (lambda: default_market(0), "n_assets"),
        (lambda: ON_HOST["randomized"].simulate(rng(), 10**9, n_paths=10**6), "limit"),
        (lambda: ON_HOST["host listings"].simulate(rng(), -1), "n_steps"),
    ],
)
def test_bad_parameters_are_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
