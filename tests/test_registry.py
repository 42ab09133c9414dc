from types import SimpleNamespace

import pytest
import torch

from sekai import registry
from sekai.core import Env, ResetResult, StepResult, Wrapper
from sekai.errors import EnvAlreadyRegistered, EnvNotFound
from sekai.registry import all_specs, deregister, make, make_tensor, make_vec, pprint_registry, register, spec
from sekai.spaces import Discrete
from sekai.wrappers import TimeLimit

MARKETS = ["Trading", "Portfolio", "MarketMaking", "OptimalExecution"]


class Endless(Env):
    def __init__(self, **arguments):
        self.arguments = arguments
        self.observation_space, self.action_space = Discrete(1), Discrete(1)

    def reset(self, *, seed=None, options=None):
        return ResetResult(0, {})

    def step(self, action):
        return StepResult(0, 0.0, False, False, {})


def record(**arguments):
    return SimpleNamespace(arguments=arguments)


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(registry._entries, "REGISTERED", dict(registry._entries.REGISTERED))


def test_register_and_deregister():
    added = register("lab/Toy-v0", Endless, reward_threshold=3)
    assert spec("lab/Toy-v0") is added is all_specs()[-1]
    with pytest.raises(EnvAlreadyRegistered, match="lab/Toy-v0"):
        register("lab/Toy-v0", record)
    assert spec("lab/Toy-v0") is added
    deregister("lab/Toy-v0")
    for call in (spec, deregister, make, make_vec, make_tensor):
        with pytest.raises(EnvNotFound, match="lab/Toy-v0"):
            call("lab/Toy-v0")


@pytest.mark.parametrize(
    "bad",
    [
        {"id": "two words"},
        {"entry_point": "no.colon"},
        {"vector_entry_point": 3},
        {"tensor_entry_point": 3},
        {"max_episode_steps": 0},
        {"reward_threshold": float("nan")},
        {"additional_wrappers": ["TimeLimit"]},
        {"additional_wrappers": TimeLimit},
        {"kwargs": 3},
    ],
)
def test_bad_registration_is_named_and_leaves_nothing(bad):
    before = all_specs()
    with pytest.raises(ValueError, match=next(iter(bad))):
        register(**{"id": "Toy-v0", "entry_point": Endless} | bad)
    assert all_specs() == before


def test_no_version_means_the_latest():
    for version in (2, 10, 9):
        register(f"Toy-v{version}", Endless)
    assert make("Toy").spec.id == "Toy-v10"


@pytest.mark.parametrize("typo", ["Tradng-v0", "TRADING-V0", "Trading-v7"])
def test_close_ids_are_suggested(typo):
    with pytest.raises(EnvNotFound, match="Trading-v0"):
        spec(typo)


def test_text_entry_points_are_imported_on_first_use():
    register("Toy-v0", "no_such_module:Toy")
    with pytest.raises(ModuleNotFoundError, match="no_such_module"):
        make("Toy-v0")


def test_make_merges_arguments_without_touching_the_defaults():
    register("Toy-v0", Endless, kwargs={"sizes": [1], "rate": 2})
    env = make("Toy-v0", rate=3)
    assert type(env) is Endless
    assert env.arguments == env.spec.kwargs == {"sizes": [1], "rate": 3}
    env.arguments["sizes"].append(2)
    assert spec("Toy-v0").kwargs == {"sizes": [1], "rate": 2}


@pytest.mark.parametrize(("override", "limit"), [(None, 3), (2, 2)])
def test_make_applies_the_limit_and_then_the_wrappers(override, limit):
    register("Toy-v0", Endless, max_episode_steps=3, additional_wrappers=[Wrapper])
    env = make("Toy-v0", max_episode_steps=override)
    assert (type(env), type(env.env), env.spec.max_episode_steps) == (Wrapper, TimeLimit, limit)
    env.reset()
    assert [env.step(0).truncated for _ in range(limit)] == [False] * (limit - 1) + [True]


def test_make_vec_calls_the_vector_entry_point():
    register("Toy-v0", Endless, vector_entry_point=record, kwargs={"rate": 2})
    assert make_vec("Toy-v0").arguments == {"num_envs": 1, "rate": 2}
    options = {"autoreset": False, "max_episode_steps": 5}
    for env in (
        make_vec("Toy-v0", 4, rate=3, **options),
        make_vec("Toy-v0", 4, rate=3, vector_kwargs=options),
    ):
        assert env.arguments == {"num_envs": 4, "rate": 3} | options
        assert (env.spec.kwargs, env.spec.max_episode_steps) == ({"rate": 3}, 5)


def test_make_tensor_calls_the_tensor_entry_point():
    register("Toy-v0", Endless, tensor_entry_point=record)
    env = make_tensor("Toy-v0", 4, env_offset=8, rate=3)
    defaults = {"device": "cpu", "dtype": torch.float32, "compile": None, "info": True, "autoreset": True}
    assert env.arguments == defaults | {"num_envs": 4, "env_offset": 8, "rate": 3}
    assert env.spec.kwargs == {"rate": 3}


def test_make_tensor_adds_a_limit_and_lifts_an_env_with_no_tensor_form():
    register("Toy-v0", Endless)
    for env in (
        make_tensor("Trading-v0", 2, max_episode_steps=2),
        make_tensor("Toy-v0", 2, max_episode_steps=2),
    ):
        env.reset(seed=0)
        assert [env.step(env.sample_action())["truncated"].all() for _ in range(3)] == [False, True, False]


@pytest.mark.parametrize(("id", "wrappers"), [("Toy-v0", ()), ("Wrapped-v0", ()), ("Trading-v0", [Wrapper])])
def test_make_vec_loops_where_no_native_batch_fits(id, wrappers):
    register("Toy-v0", Endless)
    register("Wrapped-v0", Endless, vector_entry_point=record, additional_wrappers=[Wrapper])
    vec = make_vec(id, 2, wrappers=wrappers)
    assert (type(vec).__name__, vec.num_envs, vec.spec.id) == ("SyncVecEnv", 2, id)
    with pytest.raises(ValueError, match="native"):
        make_vec(id, wrappers=wrappers, vectorization_mode="native")


def test_sub_envs_get_their_own_defaults_the_limit_and_then_the_wrappers():
    register("Toy-v0", Endless, kwargs={"sizes": [1]}, additional_wrappers=[Wrapper])
    first, second = make_vec("Toy-v0", 2, max_episode_steps=9, wrappers=[lambda env: TimeLimit(env, 2)]).envs
    assert (first.max_episode_steps, type(first.env), first.env.env.max_episode_steps) == (2, Wrapper, 9)
    first.unwrapped.arguments["sizes"].append(2)
    assert second.unwrapped.arguments == {"sizes": [1]}


@pytest.mark.parametrize(
    "bad",
    [
        {"vectorization_mode": "async"},
        {"wrappers": Wrapper},
        {"lookback": -1, "vectorization_mode": "proc"},
        {"vector_kwargs": 3},
    ],
)
def test_bad_make_vec_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        make_vec("Trading-v0", **bad)


@pytest.mark.parametrize("maker", [make_vec, make_tensor])
@pytest.mark.parametrize("num_envs", [0, 2.5, True, 10**12])
def test_bad_num_envs_is_named(maker, num_envs):
    with pytest.raises(ValueError, match="num_envs"):
        maker("Trading-v0", num_envs)


@pytest.mark.parametrize("name", MARKETS)
def test_markets_have_three_fronts(name):
    envs = [maker(f"{name}-v0") for maker in (make, make_vec, make_tensor)]
    assert [type(env).__name__ for env in envs] == [f"{name}Env", f"{name}VecEnv", f"{name}TensorEnv"]
    assert {env.spec.id for env in envs} == {f"{name}-v0"}


def test_dynamics_alone_give_three_fronts():
    register("Toy-v0", "sekai.dynamics._execution:OptimalExecution", kwargs={"n_steps": 1})
    single, batch, tensors = make("Toy-v0"), make_vec("Toy-v0", 2), make_tensor("Toy-v0", 2)
    for env in (single, batch, tensors):
        env.reset(seed=0)
        assert env.spec.kwargs == {"n_steps": 1}
    sold_at_once = -1e4 * (0.0625 + 2.5e-6 / 5 * 1e6) / 50
    assert single.step([1.0]).reward == pytest.approx(sold_at_once)
    assert batch.step([[1.0], [1.0]]).rewards == pytest.approx(sold_at_once)
    assert tensors.step(torch.ones(2, 1))["reward"].numpy() == pytest.approx(sold_at_once, rel=1e-5)


def test_pprint_registry(capsys):
    pprint_registry()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert len(rows) == len(all_specs())
    assert ["Trading-v0", "sekai.envs.finance:TradingEnv"] in rows


def test_a_registered_dynamics_can_be_differentiable():
    register("Selling-v0", type(make("OptimalExecution-v0").dynamics))
    env = make_tensor("Selling-v0", 2, differentiable=True)
    env.reset(seed=0)
    action = torch.full((2, 1), 0.5, requires_grad=True)
    env.step(action)["reward"].sum().backward()
    assert action.grad.ne(0).all()


def test_a_multi_agent_env_can_be_registered():
    register("Crowd-v0", "sekai.envs.finance:LimitOrderBookMarket")
    env = make("Crowd-v0")
    assert env.spec.id == "Crowd-v0" and env.unwrapped is env


def test_a_description_is_optional_text():
    assert register("Described-v0", "toy:Toy", description="a toy").description == "a toy"
    assert register("Plain-v0", "toy:Toy").description == ""
    with pytest.raises(ValueError, match="description must be text"):
        register("Numbered-v0", "toy:Toy", description=3)
    assert "Numbered-v0" not in [known.id for known in all_specs()]
