"""Ids and labels as small integers."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gather.losses._batch import Batch


class Keys:
    """Equal where the ids are equal. Unlike ``torch.unique``, this never waits for the device."""

    def __init__(self, ids: Tensor, columns: int) -> None:
        self._ids, self._sorted = ids.contiguous(), ids.sort().values
        self._first = torch.searchsorted(self._sorted, self._ids)
        # Columns with no id match no row.
        self.of_columns = F.pad(self._first, (0, columns - len(ids)), value=-1)

    @functools.cached_property
    def counts(self) -> Tensor:
        """How often each id occurs."""
        return torch.searchsorted(self._sorted, self._ids, right=True) - self._first


def keys_of(batch: Batch) -> Keys | None:
    return None if batch.ids is None else Keys(batch.ids, len(batch.logits.columns.values))
