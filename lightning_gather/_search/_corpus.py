"""The documents that one rank searches, a tile at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_gather._search._shards import Chunk, Shard
from lightning_gather._tree import first_of_each_id


class Corpus:
    """A shard of documents with a key for each. Of the rows with one key, only the first counts.

    ``keys`` holds those of all ranks, on the CPU. Without it a document's key is its row.
    """

    def __init__(self, shard: Shard, keys: Tensor | None = None) -> None:
        self.shard, own = shard, shard.own
        if keys is None:
            self.size = len(shard)
            self._rows = torch.arange(own.stop - own.start, device="cpu")
            self._keys = self._rows + own.start
        else:
            firsts = torch.from_numpy(first_of_each_id(keys, "document_ids"))
            self.size = len(firsts)
            is_first = torch.zeros_like(keys, dtype=torch.bool).index_fill_(0, firsts, True)
            (self._rows,) = torch.where(is_first[own])
            self._keys = keys[own][self._rows]

    def tiles(self, size: int) -> Iterator[tuple[Chunk, Tensor]]:
        for start in range(0, len(self._rows), size):
            part = slice(start, start + size)
            yield self.shard.take(self._rows[part]), self._keys[part]
