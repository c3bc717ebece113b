"""Many shards in one exchange."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._comm import get_context
from lightning_gather._errors import GatherMismatchError, name_sources
from lightning_gather._torch_internals import never_compiled


class TensorBucket:
    """Collects tensors, such as the shards of parameters, to gather them all in one exchange.

    The bucket holds references, not copies.

    Args:
        size: How many elements fill the bucket.

    Examples:
        >>> bucket, whole = TensorBucket(1024), torch.zeros(2, 2)
        >>> bucket.add_to_bucket(torch.arange(5.0), write_back_tensor=whole)
        >>> bucket.all_gather()
        >>> whole.tolist(), bucket.is_empty()
        ([[0.0, 1.0], [2.0, 3.0]], True)
    """

    def __init__(self, size: int) -> None:
        if not size >= 0:
            raise ValueError(f"size must be a number of elements, 0 or more, but got {size!r}.")
        self._max_size = size
        self.empty()

    @property
    def max_size(self) -> int:
        """How many elements fill the bucket."""
        return self._max_size

    @property
    def current_size(self) -> int:
        """How many elements it holds."""
        return self._current_size

    def add_to_bucket(
        self, tensor: Tensor, allow_oversize: bool = False, write_back_tensor: Tensor | None = None
    ) -> None:
        """Add a shard, which ``all_gather`` writes to ``write_back_tensor`` or else to itself.

        Raises:
            RuntimeError: If it does not fit, unless ``allow_oversize`` is set.
        """
        target = tensor if write_back_tensor is None else write_back_tensor
        for name, given in (("tensor", tensor), ("write_back_tensor", target)):
            if not isinstance(given, Tensor):
                raise TypeError(f"{name} must be a Tensor, but got a {type(given).__name__}.")
        if not allow_oversize and self.will_exceed_max_size(tensor.numel()):
            raise RuntimeError(
                f"Adding {tensor.numel()} elements to {self._current_size} would exceed the "
                f"bucket's max size of {self._max_size}. Gather first, or pass allow_oversize=True."
            )
        self._shards.append(tensor)
        self._targets.append(target)
        self._current_size += tensor.numel()

    def will_exceed_max_size(self, n: int) -> bool:
        """Whether ``n`` more elements would not fit."""
        return self._current_size + n > self._max_size

    def is_full_or_oversized(self) -> bool:
        """Whether no further element fits."""
        return self._current_size >= self._max_size

    def is_empty(self) -> bool:
        """Whether it holds no tensor. A shard with no elements counts as a tensor."""
        return not self._shards

    def empty(self) -> None:
        """Let go of all tensors."""
        self._shards: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._current_size = 0

    def get_bucket(self) -> list[Tensor]:
        """The tensors, in the order that they were added."""
        return list(self._shards)

    def flatten(self) -> Tensor:
        """A copy of all elements end to end. The tensors must share one dtype."""
        if len(dtypes := {shard.dtype for shard in self._shards}) > 1:
            raise TypeError(
                f"flatten needs one dtype, but the bucket holds {sorted(map(str, dtypes))}."
            )
        return torch.cat([shard.reshape(-1) for shard in self._shards] or [torch.empty(0)])

    def unflatten(self, flat: Tensor) -> tuple[Tensor, ...]:
        """Views of ``flat`` with the shapes of the bucket's tensors."""
        if flat.shape != (self._current_size,):
            raise ValueError(
                f"flat must have shape ({self._current_size},), but got {tuple(flat.shape)}."
            )
        pieces = flat.split_with_sizes([shard.numel() for shard in self._shards])
        return tuple(map(Tensor.view_as, pieces, self._shards))

    @torch.no_grad()
    def unflatten_and_copy(self, flat: Tensor) -> None:
        """Copy the elements of ``flat`` into the bucket's tensors."""
        for shard, piece in zip(self._shards, self.unflatten(flat), strict=True):
            shard.copy_(piece)

    @never_compiled
    @torch.no_grad()
    def all_gather(self, group: ProcessGroup | None = None) -> None:
        """Join each tensor's shards in rank order, write them back, and empty the bucket.

        The joined elements are cut to the size of the write-back tensor, which drops padding at the
        end. Shards may differ in size by rank, and dtypes may be mixed.

        Every rank of the group must call this, with the same number of tensors. After an error
        nothing has been written, and the bucket is as it was.
        """
        comm, call = get_context(group), f"TensorBucket.all_gather({len(self._shards)} tensors)"
        with comm.preparing(call):
            shards = [shard.reshape(-1) for shard in self._shards]
            needed = torch.tensor([[each.numel() for each in self._targets]], device="cpu")
        gathered = comm.all_gather(call, {"shards": shards, "needed": needed})
        joined, needed = gathered["shards"], gathered["needed"]
        for index, (whole, sizes) in enumerate(zip(joined, needed.T.tolist(), strict=True)):
            if short := [rank for rank, n in zip(comm.ranks, sizes, strict=True) if n > len(whole)]:
                raise GatherMismatchError(
                    f"TensorBucket.all_gather: the shards of tensor {index} hold {len(whole)} "
                    f"elements, too few for its write-back tensor on {name_sources(short)} "
                    f"({max(sizes)} elements)."
                )
        for whole, target in zip(joined, self._targets, strict=True):
            target.copy_(whole[: target.numel()].view_as(target))
        self.empty()
