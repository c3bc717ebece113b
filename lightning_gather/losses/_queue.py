"""MoCo's queue of earlier keys, which serve as negatives."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gather._comm import current_step, get_context
from lightning_gather._precision import full_precision
from lightning_gather._torch_internals import never_compiled

_CALL = "NegativeQueue.push"


class NegativeQueue(nn.Module):
    """The last ``size`` keys of all ranks, the same on every rank.

    Pass ``queue.keys`` to InfoNCE as ``shared_negatives``. Make the queue an attribute of your
    LightningModule, so that it moves to the device and is saved in checkpoints.

    Args:
        size: The most keys that it holds. It starts empty.
        width: The length of a key.

    Examples:
        >>> queue = NegativeQueue(size=3, width=1)
        >>> queue.push(torch.tensor([[1.0], [2.0]]))
        >>> queue.push(torch.tensor([[3.0], [4.0]]))
        >>> queue.keys.tolist()
        [[2.0], [3.0], [4.0]]
    """

    _never_sharded = True  # see strategies/_sharded_models.py
    rows: Tensor  # (size, width): the keys, oldest first, and then zeros
    filled: Tensor  # the number of keys
    _is_full = False  # once the host knows that, it need not wait for the device to read `filled`

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        for name, value in (("size", size), ("width", width)):
            if not (isinstance(value, Integral) and int(value) > 0):
                raise ValueError(f"{name} must be a positive int, but got {value!r}.")
        self.size, self.width = int(size), int(width)
        # Buffers of fixed shapes, since that is all that sharded checkpoints can restore.
        self.register_buffer("rows", torch.zeros(self.size, self.width))
        self.register_buffer("filled", torch.tensor(0))
        self.register_load_state_dict_post_hook(NegativeQueue._forget_count)

    @property
    def keys(self) -> Tensor:
        """The ``(m, width)`` keys so far, oldest first. A later push does not change the tensor."""
        return self.rows[: self._count()]

    @never_compiled
    def push(self, keys: Tensor) -> None:
        """Add all ranks' ``(n, width)`` keys, detached and in rank order, and drop the oldest.

        Every rank must call this. A rank may have no keys. A key that is not finite is left out.
        """
        comm = get_context()
        with comm.preparing(_CALL):
            self._check(keys)
            own = keys.detach().to(self.rows).reshape(-1, self.width)
        own = own[:0] if current_step().leaves_out_rows() else own
        new = comm.all_gather(_CALL, own, root="keys")
        is_finite = new.isfinite().all(1)
        # New tensors, since a backward pass may still need the old keys. Training must be able to
        # use them after a push in validation.
        with torch.inference_mode(False), full_precision(self.rows.device.type):
            if self._is_full and not self.rows.is_cpu:
                self.rows = _shift_in(self.rows, new, is_finite)
                return
            new, old = new[is_finite][-self.size :], self.keys
            old = old[max(0, len(old) + len(new) - self.size) :]
            count = len(old) + len(new)
            self.rows = torch.cat([old, new, self.rows[count:]])
            self.filled, self._is_full = self.filled.new_full((), count), count == self.size

    def reset_parameters(self) -> None:
        """Empty the queue, as a module made on the meta device must."""
        self.rows, self.filled = torch.zeros_like(self.rows), torch.zeros_like(self.filled)
        self._forget_count()

    def extra_repr(self) -> str:
        return f"size={self.size}, width={self.width}"

    @never_compiled
    def _count(self) -> int:
        """Others write to the buffers too, as DDP's broadcast and ``AveragedModel`` do."""
        if self._is_full and not self.filled.is_cpu:
            return self.size
        count = int(self.filled)
        self._is_full = count == self.size
        return count

    def _forget_count(self, *_: Any) -> None:
        self._is_full = False

    def _check(self, keys: Any) -> None:
        if not (isinstance(keys, Tensor) and keys.is_floating_point()):
            got = keys.dtype if isinstance(keys, Tensor) else f"a {type(keys).__name__}"
            raise TypeError(f"keys must be a floating-point Tensor, but got {got}.")
        if keys.shape[1:] != (self.width,) and keys.shape != (0,):
            raise ValueError(
                f"keys must have shape (rows, {self.width}), but got {tuple(keys.shape)}."
            )


def _shift_in(rows: Tensor, new: Tensor, is_kept: Tensor) -> Tensor:
    """``cat([rows, new[is_kept]])[-len(rows):]``, with no wait for the device."""
    kept_first = is_kept.logical_not().to(torch.uint8).argsort(stable=True)
    places = torch.arange(len(rows), device=rows.device) + is_kept.sum()
    return torch.cat([rows, new.index_select(0, kept_first)]).index_select(0, places)
