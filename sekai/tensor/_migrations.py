"""Snapshots of earlier formats, brought to the present one a format at a time."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from sekai.dynamics import Dynamics

_MARKET = "rows/market/"


def migrated(snapshot: Mapping[str, Any], market: Dynamics) -> Mapping[str, Any]:
    """The `snapshot` of an env of `market`, with the tensors and fingerprints of the present format."""
    try:
        for migrate in (_from_format_1, _from_format_2)[snapshot["format"] - 1 :]:
            snapshot = migrate(snapshot, market)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"the snapshot is damaged: its tensors cannot be read ({error!r})") from error
    return snapshot


def _from_format_1(snapshot: Mapping[str, Any], market: Dynamics) -> dict[str, Any]:
    """Format 2 keeps sums in float64 and corrects some fingerprints."""
    tensors, of_market = {}, {}
    for name, leaf in snapshot["tensors"].items():
        if name.startswith(_MARKET):
            of_market[name.removeprefix(_MARKET)] = leaf
        else:
            tensors[name] = leaf.double() if re.fullmatch(r"rows/layers/\d+/episode_return", name) else leaf
    tensors |= {_MARKET + path: leaf for path, leaf in market._from_format_1(of_market).items()}
    own, earlier = market._fingerprints(), market._format_1_fingerprints()
    parameters = {
        name: own[name] if name in earlier and saved == earlier[name] else saved
        for name, saved in snapshot["parameters"].items()
    }
    return {**snapshot, "tensors": tensors, "parameters": parameters}


def _from_format_2(snapshot: Mapping[str, Any], market: Dynamics) -> dict[str, Any]:
    """In a recorded book, format 3 keeps taken lots and cash in float64, and counts lots past the depth."""
    tensors, parameters = dict(snapshot["tensors"]), dict(snapshot["parameters"])
    if snapshot["env"]["market"] in ("BookReplay", "ExecutionReplay"):
        widened = re.compile(_MARKET + r"(\w*taken|account/cash|activity/.*)")
        tensors |= {name: leaf.double() for name, leaf in tensors.items() if widened.fullmatch(name)}
        tensors[f"{_MARKET}activity/lots_beyond_depth"] = torch.zeros_like(tensors[f"{_MARKET}activity/lots"])
    if snapshot["env"]["market"] == "BookReplay":  # the episode may go on to either kind of end
        parameters["close_out"] = market._fingerprints()["close_out"]
    return {**snapshot, "tensors": tensors, "parameters": parameters}
