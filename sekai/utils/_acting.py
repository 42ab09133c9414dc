"""What is common to every place that calls a user's policy."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn


def takes_env(policy: Any) -> bool:
    """Whether it needs two arguments, and so is called as `policy(env, observation)`."""
    if isinstance(policy, nn.Module):
        return False
    try:
        inspect.signature(policy).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False


@contextlib.contextmanager
def without_exploring(policy: Any) -> Iterator[None]:
    """Meanwhile there are no gradients, a module is in eval mode, and an actor is deterministic."""
    modes = {part: part.training for part in policy.modules()} if isinstance(policy, nn.Module) else {}
    try:
        if modes:
            policy.eval()
        with torch.no_grad(), set_interaction_type(InteractionType.DETERMINISTIC):
            yield
    finally:
        for part, training in modes.items():
            part.training = training
