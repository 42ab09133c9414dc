"""Naming the policies of a comparison, and playing them without exploration."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from sekai.baselines._baseline import Baseline
from sekai.compat._policies import Policy, as_function, require_policy, sb3_network
from sekai.evaluation._inside import observation_normalisers
from sekai.utils._acting import without_exploring
from sekai.utils._warnings import warn


def named_policies(policies: Any) -> dict[str, Any]:
    """Policies by name, from a dict of them, a list, or one."""
    if isinstance(policies, Mapping):
        pairs = [(str(name), policy) for name, policy in policies.items()]
    else:
        listed = policies if isinstance(policies, list | tuple) else [policies]
        names = [getattr(policy, "__name__", type(policy).__name__) for policy in listed]
        names = [f"{name} {i}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        pairs = list(zip(names, listed, strict=True))
    if not pairs:
        raise ValueError("policies is empty")
    for name, policy in pairs:
        require_policy(name, policy)
    if len(dict(pairs)) < len(pairs):
        raise ValueError("two policies have one name; pass a dict from names to policies")
    return dict(pairs)


@contextlib.contextmanager
def acting(policy: object, env: Any) -> Iterator[Policy]:
    """`policy` in one calling convention. Meanwhile a module is in eval mode and does not explore."""
    network = sb3_network(policy)
    with without_exploring(policy if network is None else network):
        act = as_function(policy, env)
        if network is not None:
            _warn_of_a_missing_normaliser(policy, env)
        yield act


def as_kernel(policy: object, env: Any) -> Policy | None:
    """A quicker form of a baseline for many steps of the tensor `env`, if it has one."""
    return policy._for_many_steps(env) if isinstance(policy, Baseline) and env._kind == "tensor" else None


def _warn_of_a_missing_normaliser(model: object, env: Any) -> None:
    """Where it belongs among the other wrappers of `env` is unknown, so it cannot be added unasked."""
    trained_on = getattr(getattr(model, "env", None), "sekai_env", None)
    if trained_on is not None and observation_normalisers(trained_on) and not observation_normalisers(env):
        warn(
            f"the {type(model).__name__} model was trained on normalised observations, and is shown raw ones "
            "here; add a NormalizeObservation with the statistics of training"
        )
