"""Snapshots: plain dicts of tensors, numbers and text, which `torch.load(weights_only=True)` reads."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sekai._engine.runner import Runner
from sekai._engine.state import EnvState, Waiting, common_step, map_envs
from sekai._tensors.trees import Tree, named_leaves, tree_map, with_leaves
from sekai.tensor._migrations import migrated
from sekai.utils import _checks as check
from sekai.utils._fingerprint import fingerprint

FORMAT = 3
_LAST_SHOWN = "waiting_observation"  # absent unless envs wait under a normaliser
_ENTRIES = ("format", "env", "parameters", "tensors", "clock", "samples", "host")


def take(runner: Runner) -> dict[str, Any]:
    """Everything that the next steps depend on, apart from the parameters and the price history."""
    common, state = runner.common, _stored(runner, runner.running_state())
    if common.state.waiting is not None:
        state[_LAST_SHOWN] = common.state.waiting.observations.get(len(runner.layers))
    return {
        "format": FORMAT,
        "env": _describe(runner),
        "parameters": common.original._fingerprints(),
        "tensors": {name: leaf.detach().clone() for name, leaf in named_leaves(state)},
        "clock": common_step(common.state),
        "samples": int(common.state.samples) if runner.device.type != "meta" else 0,
        "host": _host_memory(runner),
    }


def restore(runner: Runner, snapshot: Any) -> None:
    """Continue from `snapshot`, or raise a ValueError and change nothing."""
    if not isinstance(snapshot, Mapping) or "format" not in snapshot:
        raise ValueError("this is not a sekai snapshot: it has no format version")
    if not isinstance(snapshot["format"], int) or not 1 <= snapshot["format"] <= FORMAT:
        raise ValueError(
            f"the snapshot has format {snapshot['format']!r}; this sekai reads formats 1 to {FORMAT}"
        )
    if missing := [name for name in _ENTRIES if name not in snapshot]:
        raise ValueError(f"the snapshot is incomplete: it lacks {', '.join(missing)}")
    for name in ("env", "parameters", "tensors", "host"):
        if not isinstance(snapshot[name], Mapping):
            raise ValueError(f"the snapshot is damaged: its {name} is not a dict")
    common = runner.common
    _require_equal(snapshot["env"], _describe(runner))
    snapshot = migrated(snapshot, common.original)
    # A snapshot from before a parameter existed ran with that parameter's default.
    own, fields = common.original._fingerprints(), dataclasses.fields(common.original)
    defaults = {field.name: fingerprint(field.default) for field in fields if field.name in own}
    _require_equal({**defaults, **snapshot["parameters"]}, own)
    if snapshot["clock"] is not None:  # it follows from the state, but a wrong one is a sign of damage
        check.count("the snapshot's clock", snapshot["clock"], at_least=0)
    samples = check.count("the snapshot's samples", snapshot["samples"], at_least=0)

    def for_all_envs(leaf: Tensor) -> Tensor:
        return leaf.expand(runner.num_envs, *leaf.shape[1:])

    example, frame = runner.example()
    like = map_envs(for_all_envs, example)
    template = _stored(runner, like)
    if any(str(name).startswith(_LAST_SHOWN) for name in snapshot["tensors"]):
        template[_LAST_SHOWN] = tree_map(for_all_envs, frame.observation)
    saved = _filled(template, snapshot["tensors"])
    opener = _load_host_memory(runner, snapshot["host"])

    anyone_waits = runner.device.type != "meta" and saved["waiting"].done.any()
    last_shown = {len(runner.layers): saved[_LAST_SHOWN]} if _LAST_SHOWN in saved else {}
    state = like._replace(
        market=saved["rows"]["market"],
        wrappers=dict(zip(like.wrappers, saved["rows"]["layers"], strict=True)),
        opener=opener,
        streams=saved["streams"],
        parameters=common.variation.parameters(common.dynamics, saved["rows"]["parameters"]),
        shared=saved["pooled"],
        samples=torch.full_like(like.samples, samples),
        waiting=Waiting(saved["waiting"], last_shown) if anyone_waits else None,
    )
    runner.commit(state)


def _host_memory(runner: Runner) -> dict[str, Any]:
    common = runner.common
    parts = [part.state_dict() for part in common.dynamics._host_parts]
    return copy.deepcopy({"opener": common.state.opener or common.opener.state_dict(), "parts": parts})


def _load_host_memory(runner: Runner, memory: Mapping[str, Any]) -> Tree:
    """Returns what of it belongs in `EnvState.opener`."""

    def load(saved: Mapping[str, Any]) -> Tree:
        runner.common.opener.load_state_dict(saved["opener"])
        for part, state in zip(runner.market._host_parts, saved["parts"], strict=True):
            part.load_state_dict(state)
        return _filled(runner.state.opener, saved["opener"])

    # Before its first episode a part may have no memory to describe, and there is none to lose.
    before = None if runner.state.market is None else _host_memory(runner)
    try:
        return load(copy.deepcopy(memory))
    except Exception as error:
        if before is not None:
            load(before)
        raise ValueError(f"the snapshot is damaged: its host memory cannot be loaded ({error!r})") from error


def _stored(runner: Runner, state: EnvState) -> dict[str, Tree]:
    """The tensors of `state`, nested under the names that the format gives them."""
    rows = {"market": state.market, "layers": tuple(state.wrappers.values())}
    rows["parameters"] = state.parameters and state.parameters.values  # the rest follows from these
    return {"rows": rows, "pooled": state.shared, "streams": state.streams, "waiting": runner.waiting_flags()}


def _describe(runner: Runner) -> dict[str, Any]:
    common = runner.common
    return {
        "market": type(common.original).__name__,
        "num_envs": runner.num_envs,
        "env_offset": runner.settings.env_offset,
        "dtype": str(runner.dtype),
        "wrappers": fingerprint(runner.layers),
    }


def _require_equal(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for name in {**own, **saved}:
        if saved.get(name) != own.get(name):
            raise ValueError(
                f"the snapshot is of another env: its {name} is {saved.get(name)}, not {own.get(name)}"
            )


def _filled(template: Tree, tensors: Mapping[str, Any]) -> Tree:
    """Copies of the saved `tensors`, in the structure and on the device of `template`."""
    leaves = []
    for name, like in named_leaves(template):
        saved = tensors.get(name)
        if not isinstance(saved, Tensor) or saved.shape != like.shape or saved.dtype != like.dtype:
            raise ValueError(
                f"the snapshot is damaged: {name} is not a {like.dtype} tensor of {tuple(like.shape)}"
            )
        leaves.append(saved.detach().to(like.device, copy=True, memory_format=torch.contiguous_format))
    return with_leaves(template, leaves)
