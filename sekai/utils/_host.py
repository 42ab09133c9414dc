"""The slow adapter for a user's NumPy objects, which may keep memory on `self`. It is never traced."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai.utils._fingerprint import fingerprint

_ARRAY = "__numpy__"


class HostPart:
    """One such object. With `resets`, its `reset(mask)` is called whenever episodes begin."""

    def __init__(self, part: Any, *, resets: bool = False, remembers: bool = False) -> None:
        self.part, self.resets, self.remembers = part, resets, remembers
        self.name = type(part).__name__
        self.batched = True  # False in a single env, whose parts see no env axis
        self._pristine = None if remembers else fingerprint(vars(part))

    def argument(self, values: Tensor) -> Any:
        """`values` [N, ...] as the part takes them: a float64 array of its own, or a float."""
        array = values.detach().cpu().numpy().astype(np.float64, order="C")
        if self.batched:
            return array
        return array[0] if array.ndim > 1 else array.item()

    def result(self, values: object, like: Tensor) -> Tensor:
        """What the part returned, as a tensor like `like` [N]."""
        try:
            array = np.broadcast_to(np.asarray(values).astype(np.float64, casting="same_kind"), like.shape)
        except (TypeError, ValueError):
            raise ValueError(f"{self.name} must return one number for each env, got {values!r:.80}") from None
        return torch.tensor(array, dtype=like.dtype, device=like.device)

    def restart(self, mask: Tensor | None) -> None:
        """Tell the part that the envs in `mask` [N], or all, begin an episode."""
        if self.resets:
            self.part.reset(*(() if mask is None else (mask.cpu().numpy().copy(),)))

    def state_dict(self) -> Any:
        """The part's memory, in types that `torch.load(weights_only=True)` reads."""
        if hasattr(self.part, "state_dict"):
            return _storable(self.part.state_dict())
        if self.remembers or fingerprint(vars(self.part)) != self._pristine:
            raise ValueError(
                f"{self.name} keeps memory on the host, so a snapshot needs its "
                "state_dict() and load_state_dict(state)"
            )
        return None

    def load_state_dict(self, state: Any) -> None:
        """Restore what `state_dict` returned."""
        if state is not None:
            self.part.load_state_dict(_restored(state))


def _storable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {_ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_storable, value))
    return value.item() if isinstance(value, np.generic) else value


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            return value[_ARRAY].cpu().numpy().copy()
        return {key: _restored(item) for key, item in value.items()}
    return type(value)(map(_restored, value)) if type(value) in (list, tuple) else value
