"""How A assets share the S slots of an observation and an action."""

import torch
from torch import Tensor

from sekai._tensors.portable import Portable
from sekai.finance.universe import assign_slots


class OwnSlots(Portable):
    """Asset k is always in slot k, and any further slots stay empty. It needs no state."""

    def __init__(self, n_assets: int, n_slots: int) -> None:
        self.n_assets, self.n_slots = n_assets, n_slots

    def update(self, owners: Tensor | None, listed: Tensor, order: Tensor | None) -> Tensor | None:
        """The state on a row where `listed` [N, A] holds; `owners` is None at a start.

        `order` [N, 2, A] holds the assets in the order in which they get slots, and each one's place in that.
        """
        return None

    def occupied(self, owners: Tensor, listed: Tensor) -> Tensor:
        """[N, S] bool."""
        return self.widened(listed)

    def assets(self, owners: Tensor, listed: Tensor) -> Tensor:
        """[N, S] each slot's asset, or -1."""
        return torch.where(self.widened(listed), torch.arange(self.n_slots, device=listed.device), -1)

    def columns(self, owners: Tensor) -> Tensor | None:
        """What to ask a feed for. `widened` then makes slots of its answer."""
        return None

    def widened(self, values: Tensor) -> Tensor:
        """[N, S, ...] from [N, columns, ...]."""
        if values.shape[1] == self.n_slots:
            return values
        padding = values.new_zeros(values.shape[0], self.n_slots - values.shape[1], *values.shape[2:])
        return torch.cat([values, padding], 1)

    def by_slot(self, owners: Tensor, values: Tensor) -> Tensor:
        """[N, S] from `values` [N, A], which are zero for assets that have no slot."""
        return self.widened(values)

    def by_asset(self, owners: Tensor, values: Tensor) -> Tensor:
        """[N, A] from `values` [N, S], which are zero in empty slots."""
        return values[:, : self.n_assets]


class SharedSlots(OwnSlots):
    """Slots that are given out by the rule of `SlotMap`. The state is `assets`."""

    def update(self, owners: Tensor | None, listed: Tensor, order: Tensor | None) -> Tensor:
        if owners is None:
            owners = listed.new_full((listed.shape[0], self.n_slots), -1, dtype=torch.int64)
        if order is None:
            return assign_slots(owners, listed)
        queue, places = order.unbind(1)
        return _looked_up(queue, assign_slots(_looked_up(places, owners), listed.gather(1, queue)))

    def occupied(self, owners: Tensor, listed: Tensor) -> Tensor:
        return owners >= 0

    def assets(self, owners: Tensor, listed: Tensor) -> Tensor:
        return owners

    def columns(self, owners: Tensor) -> Tensor:
        return owners.clamp(min=0)

    def by_slot(self, owners: Tensor, values: Tensor) -> Tensor:
        return torch.where(owners >= 0, values.gather(1, self.columns(owners)), 0.0)

    def by_asset(self, owners: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(values.shape[0], self.n_assets).scatter_add(1, self.columns(owners), values)


def _looked_up(table: Tensor, entries: Tensor) -> Tensor:
    """[N, S] each env's `table` [N, A] at `entries`, in which -1 stays -1."""
    return torch.where(entries >= 0, table.gather(1, entries.clamp(min=0)), -1)
